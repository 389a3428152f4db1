"""Judges a safetensors variant by what vLLM made of it."""

from collections.abc import Iterator

from jobs.graphs.runtimes import Evidence
from jobs.planner.variants import PlannedVariant
from jobs.releases.gates import Judged, not_run, runtime_checks, verdict
from jobs.releases.manifest import Check, Reply, RuntimeRecord, Serving
from workers.data.prompts import QUESTIONS
from workers.runtimes.vllm import Served
from workers.stages.verify import LoadingTrial, ServeInVllm

_MAX_LOADER_KL = 0.005
_MAX_SIMULATION_KL = 1  # Two roundings of activations soon drift apart.


def _serving(served: Served | None) -> Serving | None:
    if served is None:
        return None
    return Serving(
        startup_seconds=served.start_seconds,
        tokens_per_second=served.tokens_per_second or 0,
        memory=served.weights_bytes,
    )


def _canary_checks(asked: ServeInVllm, served: Served, source: Served | None) -> Iterator[Check]:
    met = [canary.is_met_by(answer) for canary, answer in zip(asked.canaries, served.answers, strict=True)]
    stopped = sum(answer.stopped for answer in served.answers)
    if stopped or (source and any(answer.stopped for answer in source.answers)):
        yield verdict("stops", stopped > 0, f"{stopped} of {len(met)} replies ended by themselves.")
    if missed := [number for number, is_met in enumerate(met[len(QUESTIONS) :], 1) if not is_met]:
        answer = served.answers[len(QUESTIONS) + missed[0] - 1]
        yield verdict(
            "panel", False, f"Canary {missed[0]} of the recipe got {(answer.refusal or answer.text)[:200]!r}."
        )
        return
    theirs = zip(asked.canaries, source.answers[: len(QUESTIONS)] if source else (), met, strict=False)
    kept = [is_met for canary, answer, is_met in theirs if canary.is_met_by(answer)]
    if kept or met[len(QUESTIONS) :]:
        detail = f"It gets {sum(kept)} of the {len(kept)} questions that the source gets"
        yield verdict(
            "panel", 2 * sum(kept) >= len(kept), f"{detail}, and meets {len(met) - len(QUESTIONS)} canaries."
        )


def judge_served(evidence: Evidence, served: Served, record: RuntimeRecord) -> Judged:
    assert isinstance(evidence.asked, ServeInVllm)
    source = evidence.source_trial.served if evidence.source_trial else None
    replies = [
        Reply(
            prompt=text
            if isinstance(text := canary.messages[-1].content, str)
            else " ".join(getattr(part, "text", f"[{part.type}]") for part in text),
            text=answer.refusal or answer.text,
            stopped=answer.stopped,
            source_text=source.answers[number].text if source else None,
        )
        for number, (canary, answer) in enumerate(zip(evidence.asked.canaries, served.answers, strict=True))
    ]
    refusal = served.answers[0].refusal
    detail = f"vLLM {record.version} serves it" + (
        f", and refuses a chat: {refusal}" if refusal else " and replies."
    )
    # A model without a chat template refuses chats whatever its weights.
    is_sound = not refusal or (source is not None and source.answers[0].refusal is not None)
    checks = [verdict("runtime", is_sound, detail), *_canary_checks(evidence.asked, served, source)]
    update = {
        "kind": "served",
        "replies": replies,
        "serving": _serving(served),
        "source_serving": _serving(source),
    }
    checks += [
        not_run(name, "vLLM reads the source's own files for it.") for name in ("token_ids", "template")
    ]
    why_not = "The source gave no answers to compare with."
    return runtime_checks(checks, why_not), record.model_copy(update=update)


def loader_check(trial: LoadingTrial, variant: PlannedVariant, version: str) -> Check:
    if trial.unsupported:
        return not_run("runtime", trial.unsupported)
    said = f"Loader check only: vLLM {version} took every tensor on a CPU, and served nothing."
    if trial.kl is None:
        return verdict(
            "runtime", True, f"{said} Logits were not compared. {trial.no_kl_because or ''}".strip()
        )
    ours, limit = (
        ("simulation", _MAX_SIMULATION_KL) if variant.rounds_activations else ("decode", _MAX_LOADER_KL)
    )
    detail = f"{said} Its logits are at KL {trial.kl:.2g} from our {ours}, against a limit of {limit}."
    return verdict("runtime", trial.kl <= limit, detail)
