"""Judges a variant by what its runtime made of it."""

from collections.abc import Sequence

from jobs.graphs.runtimes import Evidence
from jobs.planner.variants import PlannedVariant
from jobs.recipes.checks import Vllm
from jobs.releases.gates import Judged, Limits, runtime_checks, verdict
from jobs.releases.llama_cpp_gates import judge_in_llama_cpp
from jobs.releases.manifest import RuntimeRecord
from jobs.releases.vllm_gates import judge_served, loader_check
from workers.stages.replies import Opinion
from workers.stages.verify import LlamaCppTrial, LoadingTrial, ServingTrial
from workers.tokenizer import SourceTokenizer

_ABSENT = {"llama.cpp": "llama-server was not found.", "vLLM": "QUANTFLEET_VLLM names no vLLM."}


def judge_runtime(
    variant: PlannedVariant,
    evidence: Evidence | None,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer | None,
    limits: Limits,
    options: Vllm,
) -> Judged:
    if evidence is None:
        absent = _ABSENT[variant.container.runtime]
        return runtime_checks(
            [], "The recipe skips the runtime." if "runtime" in variant.gates.skip else absent
        ), None
    trial, runtime = evidence.trial, evidence.runtime
    assert trial is not None
    if trial.error:
        return runtime_checks(
            [verdict("runtime", False, trial.error)], f"It does not load in {runtime.name}."
        ), None
    if isinstance(trial, LlamaCppTrial) and trial.tried:
        return judge_in_llama_cpp(evidence, trial.tried, opinions, tokenizer, limits)
    named = {"plugins": list(options.plugins), "serve_flags": list(options.serve_flags)}
    record = RuntimeRecord(name=runtime.name, version=runtime.version, kind="loader check", **named)
    if isinstance(trial, ServingTrial) and trial.served:
        return judge_served(evidence, trial.served, record)
    assert isinstance(trial, LoadingTrial)
    checks = runtime_checks(
        [loader_check(trial, variant, runtime.version)],
        "Nothing was served: that needs a GPU and a whole vLLM.",
    )
    return checks, None if trial.unsupported else record
