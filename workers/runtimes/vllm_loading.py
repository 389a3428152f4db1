"""The loader check: what vLLM makes of checkpoints where there is no GPU to serve them."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from cluster.errors import QuantfleetError
from workers.runtimes import vllm_loader
from workers.runtimes.processes import running
from workers.runtimes.runtime import Runtime
from workers.runtimes.server import patience
from workers.runtimes.vllm_environment import WAY_OUT, prepare_environment
from workers.runtimes.vllm_loader.findings import LOGITS

_PACKAGE = "quantfleet_vllm_loader"


@dataclass(frozen=True)
class Loaded:
    """Read `unsupported` first: it means that nothing was checked, so there are no problems either."""

    problems: list[str] = field(default_factory=list)
    unsupported: str | None = None
    logits: np.ndarray | None = None  # [tokens, vocabulary] in float32.
    no_logits_because: str | None = None
    parameters: dict[str, np.ndarray] = field(default_factory=dict)  # Decoded, by vLLM's fused names.


def check_loading(
    runtime: Runtime,
    folders: Sequence[Path],
    tokens: Sequence[int],
    *,
    plugins: Sequence[str] = (),
    wheels: Sequence[Path] = (),
    want_parameters: bool = False,
) -> list[Loaded]:
    """One process takes all the folders, because importing vLLM takes longer than loading a small model."""
    if runtime.version.partition("+")[0] != vllm_loader.SUITED_VERSION:
        reason = f"The loader check is written for vLLM {vllm_loader.SUITED_VERSION}, not {runtime.version}."
        return [Loaded(unsupported=reason, no_logits_because=reason) for _ in folders]
    if not folders:
        return []
    with tempfile.TemporaryDirectory(prefix="quantfleet-vllm-") as name:
        scratch = Path(name)
        environment = prepare_environment(runtime, scratch / "packages", plugins, wheels) | {
            "VLLM_TARGET_DEVICE": "cpu",
            "TORCHDYNAMO_DISABLE": "1",
            "VLLM_CACHE_ROOT": str(scratch / "cache"),
        }
        shutil.copytree(Path(vllm_loader.__file__).parent, scratch / "packages" / _PACKAGE)
        request = {
            "folders": [str(Path(folder).absolute()) for folder in folders],
            "tokens": [int(token) for token in tokens],
            "want_parameters": want_parameters,
        }
        (scratch / "request.json").write_text(json.dumps(request))
        with running([runtime.program, "-m", _PACKAGE, scratch], environment, scratch) as child:
            try:
                failure = child.ending() if child.process.wait(patience() * len(folders)) else None
            except subprocess.TimeoutExpired:
                failure = "ran out of time (QUANTFLEET_RUNTIME_TIMEOUT can allow it more)"
            if failure and not (scratch / "started").exists():
                raise QuantfleetError(
                    f"The loader check {failure} at its start:\n{child.last_words()}\n{WAY_OUT}"
                )
            if failure:  # Most likely for want of memory, which says nothing of the checkpoint.
                folder = folders[min(len(list(scratch.glob("*.npz"))), len(folders) - 1)]
                raise QuantfleetError(
                    f"The loader check {failure} while loading {folder}:\n{child.last_words()}"
                )
        return [_read(scratch / str(number)) for number in range(len(folders))]


def _read(stem: Path) -> Loaded:
    findings = json.loads(stem.with_suffix(".json").read_text())
    with np.load(stem.with_suffix(".npz")) as stored:
        arrays = dict(stored)
    logits = arrays.pop(LOGITS, None)
    because = findings["no_logits_because"]
    if logits is None and because is None:
        because = findings["unsupported"] or "It did not load soundly."
    return Loaded(findings["problems"], findings["unsupported"], logits, because, arrays)
