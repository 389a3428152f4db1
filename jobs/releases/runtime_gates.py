"""Judges a variant by what llama.cpp or vLLM made of it."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from jobs.graphs.runtimes import Evidence
from jobs.planner.variants import PlannedVariant
from jobs.recipe_checks import Vllm
from jobs.releases.gates import Limits, not_run, verdict
from jobs.releases.manifest import Check, Reply, RuntimeRecord, Serving
from workers.data.prompts import PANEL
from workers.runtimes.llama_cpp import Tried
from workers.runtimes.vllm import Served
from workers.stages.panel import Opinion
from workers.stages.verify import LlamaCppTrial, LoadingTrial, ServeInVllm, ServingTrial, TryInLlamaCpp
from workers.tokenizer import SourceTokenizer
from workers.tokenizer.chat import render_chat

_NAMES = ("runtime", "token_ids", "template", "stops", "panel")
_MAX_LOADER_KL = 0.005
Judged = tuple[list[Check], RuntimeRecord | None]


def _completed(checks: Sequence[Check], why_not: str) -> list[Check]:
    found = {check.name: check for check in checks}
    return [found.get(name) or not_run(name, why_not) for name in _NAMES]


def _template_check(asked: TryInLlamaCpp, rendered: str, tokenizer: SourceTokenizer) -> Check:
    template, bos = str(tokenizer.chat_template), tokenizer.special_texts.get("bos_token", "")
    if "strftime_now" in template or "date_string" in template:
        return not_run("template", "The template prints the date.")
    # llama.cpp turns thinking on where a template has the switch.
    ours = [
        render_chat(template, asked.chat, tokenizer.special_texts | more)
        for more in ({}, {"enable_thinking": True})
    ]
    is_same = rendered.removeprefix(bos) in [text.removeprefix(bos) for text in ours]
    detail = (
        "as the source does." if is_same else f"as {rendered[:300]!r}, and the source as {ours[0][:300]!r}."
    )
    return verdict("template", is_same, f"The file renders a chat of three turns {detail}")


def _stop_check(tried: Tried, opinions: Sequence[Opinion], tokenizer: SourceTokenizer) -> Check:
    replies = tried.replies
    if any(set(reply.tokens[: -1 if reply.stopped else None]) & set(tokenizer.stop_ids) for reply in replies):
        return verdict("stops", False, "A reply ran on past the source's end token.")
    if stopped := sum(reply.stopped for reply in replies):
        return verdict("stops", True, f"{stopped} of {len(replies)} replies ended by themselves.")
    if 2 * sum(opinion.would_stop for opinion in opinions) >= len(replies):
        return verdict("stops", False, "No reply ended, though the source would have ended them.")
    return not_run(
        "stops", "No reply ended in the tokens allowed, and nothing shows that the source would have."
    )


def _llama_cpp_checks(
    asked: TryInLlamaCpp,
    tried: Tried,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer,
    limits: Limits,
) -> Iterator[Check]:
    pairs = zip(asked.probes, tried.probe_tokens, strict=True)
    wrong = [text for text, ids in pairs if list(ids) != tokenizer.encoder.encode(text, parse_special=True)]
    detail = (
        f"They differ from the source's for {wrong[0]!r}."
        if wrong
        else "They are the source's on every probe."
    )
    yield verdict("token_ids", not wrong, detail)
    if tried.chat_prompt is None:
        yield not_run("template", "The model has no chat template.")
    else:
        yield _template_check(asked, tried.chat_prompt, tokenizer)
    yield _stop_check(tried, opinions, tokenizer)
    if gaps := [gap for opinion in opinions for gap in opinion.gaps]:
        gap, limit = fmean(gaps), limits.max_panel_gap
        detail = f"The source prefers its own tokens by {gap:.3f} nats, against a limit of {limit:g}."
        yield verdict("panel", gap <= limit, detail)


def _in_llama_cpp(
    evidence: Evidence,
    tried: Tried,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer | None,
    limits: Limits,
) -> Judged:
    assert isinstance(evidence.asked, TryInLlamaCpp)
    runtime, replies = evidence.runtime, []
    answers = all(reply.tokens or reply.stopped for reply in tried.replies)
    checks = [
        verdict(
            "runtime",
            answers,
            f"llama.cpp {runtime.version} loads it and {'replies' if answers else 'is silent'}.",
        )
    ]
    if tokenizer:
        checks += _llama_cpp_checks(evidence.asked, tried, opinions, tokenizer, limits)
        shares = [fmean(gap == 0 for gap in each.gaps) if each.gaps else None for each in opinions] or [
            None
        ] * len(PANEL)
        replies = [
            Reply(prompt=prompt, text=reply.text, stopped=reply.stopped, source_agreement=share)
            for prompt, reply, share in zip(PANEL, tried.replies, shares, strict=True)
        ]
    record = RuntimeRecord(name=runtime.name, version=runtime.version, kind="served", replies=replies)
    return _completed(checks, "It needs the source to be run, and it was not."), record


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
    if missed := [number for number, is_met in enumerate(met[len(PANEL) :], 1) if not is_met]:
        answer = served.answers[len(PANEL) + missed[0] - 1]
        yield verdict(
            "panel", False, f"Canary {missed[0]} of the recipe got {(answer.refusal or answer.text)[:200]!r}."
        )
        return
    theirs = zip(asked.canaries, source.answers[: len(PANEL)] if source else (), met, strict=False)
    kept = [is_met for canary, answer, is_met in theirs if canary.is_met_by(answer)]
    if kept or met[len(PANEL) :]:
        detail = f"It gets {sum(kept)} of the {len(kept)} questions that the source gets"
        yield verdict(
            "panel", 2 * sum(kept) >= len(kept), f"{detail}, and meets {len(met) - len(PANEL)} canaries."
        )


def _served_by_vllm(evidence: Evidence, served: Served, record: RuntimeRecord) -> Judged:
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
    why_not = "The source gave nothing to compare with, or vLLM reads the source's own files for it."
    return _completed(checks, why_not), record.model_copy(update=update)


def _loader_check(trial: LoadingTrial, variant: PlannedVariant, version: str) -> Check:
    if trial.unsupported:
        return not_run("runtime", trial.unsupported)
    said = f"Loader check only: vLLM {version} took every tensor on a CPU, and served nothing."
    if trial.kl is None:
        return verdict(
            "runtime", True, f"{said} Logits were not compared. {trial.no_kl_because or ''}".strip()
        )
    if variant.scheme and variant.scheme.activations:  # Two roundings of activations soon drift apart.
        return verdict(
            "runtime", trial.kl < 1, f"{said} Its logits are at KL {trial.kl:.2g} from our simulation."
        )
    detail = (
        f"{said} Its logits are at KL {trial.kl:.2g} from our decode, against a limit of {_MAX_LOADER_KL}."
    )
    return verdict("runtime", trial.kl <= _MAX_LOADER_KL, detail)


def judge_runtime(
    variant: PlannedVariant,
    evidence: Evidence | None,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer | None,
    limits: Limits,
    options: Vllm,
) -> Judged:
    if evidence is None:
        absent = "QUANTFLEET_VLLM names no vLLM." if variant.scheme else "llama-server was not found."
        return _completed(
            [], "The recipe skips the runtime." if "runtime" in variant.gates.skip else absent
        ), None
    trial, runtime = evidence.trial, evidence.runtime
    assert trial is not None
    if trial.error:
        return _completed(
            [verdict("runtime", False, trial.error)], f"It does not load in {runtime.name}."
        ), None
    if isinstance(trial, LlamaCppTrial) and trial.tried:
        return _in_llama_cpp(evidence, trial.tried, opinions, tokenizer, limits)
    named = {"plugins": list(options.plugins), "serve_flags": list(options.serve_flags)}
    record = RuntimeRecord(name=runtime.name, version=runtime.version, kind="loader check", **named)
    if isinstance(trial, ServingTrial) and trial.served:
        return _served_by_vllm(evidence, trial.served, record)
    assert isinstance(trial, LoadingTrial)
    checks = _completed([_loader_check(trial, variant, runtime.version)], "With no GPU, nothing was served.")
    return checks, None if trial.unsupported else record
