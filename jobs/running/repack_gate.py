"""The runtime gate of a repack: vLLM's loader check, on the files as they lie in the store."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from cluster.sizes import format_size
from cluster.store import Store
from cluster.store.folder import explain_disk_errors
from jobs.graphs import needs
from jobs.planner.plan import Plan
from jobs.releases.download import fetch, sole_writer
from jobs.releases.gates import not_run
from jobs.releases.manifest import SKIPPED, Check, File, RuntimeRecord
from jobs.releases.runtime_gates import ABSENT, loader_check
from jobs.tracking.monitor import Monitor
from workers.runtimes.runtime import Runtime
from workers.runtimes.vllm import check_loading, find_vllm
from workers.stages.verify import loading_trial

_TOKENS = (1, 2, 3)


def loader_for(plan: Plan) -> Runtime | str:
    """The vLLM that will load it, or why none will."""
    recipe, needed = plan.inputs.request.recipe, needs.loading_in_vllm(2 * plan.model.parameters).memory
    if recipe.gates and "runtime" in recipe.gates.skip:
        return f"{SKIPPED} the runtime."
    if recipe.vllm and recipe.vllm.plugins:
        return "It needs vLLM plugins, and a repack attaches no wheels."
    if (runtime := find_vllm()) and needed > psutil.virtual_memory().total:
        return f"Loading it takes {format_size(needed)} of memory, which the job's driver does not have."
    return runtime or ABSENT["vLLM"]


def try_in_vllm(
    runtime: Runtime | str, store: Store, folder: str, files: Sequence[File], monitor: Monitor
) -> tuple[Check, RuntimeRecord | None]:
    if isinstance(runtime, str):
        return not_run("runtime", runtime), None
    monitor.note("Loading it in vLLM")
    (scratch := store.scratch_folder()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".quantfleet-", dir=scratch) as root:
        with explain_disk_errors(Path(root)), sole_writer(Path(root)):
            for file in files:
                fetch(store, f"{folder}/{file.path}", Path(root), file, lambda _: monitor.check_cancelled())
        checkpoint = Path(root, files[0].path).parent
        (found,) = check_loading(runtime, [checkpoint], _TOKENS)
    found.no_logits_because = found.no_logits_because or "They are finite, and a repack has no others."
    trial = loading_trial(found, checkpoint)
    record = RuntimeRecord(name=runtime.name, version=runtime.version, kind="loader check")
    return loader_check(trial, runtime.version), None if trial.error or trial.unsupported else record
