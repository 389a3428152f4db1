"""Judges a variant by what its runtime made of it: llama.cpp for a GGUF, and vLLM for safetensors."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean

from jobs.graphs.runtimes import Evidence
from jobs.planner.variants import PlannedVariant
from jobs.recipes.checks import Vllm
from jobs.releases.gates import Judged, Limits, not_run, runtime_checks, verdict
from jobs.releases.manifest import SKIPPED, Check, Reply, RuntimeRecord, Serving
from workers.data.prompts import QUESTIONS
from workers.runtimes.canaries import Canary
from workers.runtimes.llama_cpp import Tried
from workers.runtimes.vllm import Served
from workers.stages.replies import Opinion
from workers.stages.verify import LlamaCppTrial, LoadingTrial, ServeInVllm, ServingTrial, TryInLlamaCpp
from workers.tokenizer import SourceTokenizer

ABSENT = {"llama.cpp": "llama-server was not found.", "vLLM": "QUANTFLEET_VLLM names no vLLM."}
_MAX_LOADER_KL = 0.005
# Two roundings of activations soon drift apart, until each adds its own error. So the limit grows with that.
_MAX_SIMULATION_KL, _MAX_ROUNDINGS = 1, 3


def _template_check(asked: TryInLlamaCpp, rendered: str, tokenizer: SourceTokenizer) -> Check:
    template, bos = str(tokenizer.chat_template), tokenizer.tokens[tokenizer.special_ids["bos"]]
    if "strftime_now" in template or "date_string" in template:
        return not_run("template", "The template prints the date.")
    # llama.cpp turns thinking on where a template has the switch.
    ours = [tokenizer.render_prompts([asked.chat], **more)[0] for more in ({}, {"enable_thinking": True})]
    is_same = rendered.removeprefix(bos) in [text.removeprefix(bos) for text in ours]
    how = "the source does" if is_same else f"{rendered[:300]!r}, and the source as {ours[0][:300]!r}"
    return verdict("template", is_same, f"The file renders a chat of three turns as {how}.")


def _stop_check(tried: Tried, opinions: Sequence[Opinion], tokenizer: SourceTokenizer) -> Check:
    replies = tried.replies
    if any(set(reply.tokens[: -1 if reply.stopped else None]) & set(tokenizer.stop_ids) for reply in replies):
        return verdict("stops", False, "A reply ran on past the source's end token.")
    if stopped := sum(reply.stopped for reply in replies):
        return verdict("stops", True, f"{stopped} of {len(replies)} replies ended by themselves.")
    if 2 * sum(opinion.would_stop for opinion in opinions) >= len(replies):
        return verdict("stops", False, "No reply ended, though the source would have ended them.")
    why = "No reply ended in the tokens allowed, and nothing shows that the source would have."
    return not_run("stops", why)


def _llama_cpp_checks(
    asked: TryInLlamaCpp,
    tried: Tried,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer,
    limits: Limits,
) -> Iterator[Check]:
    pairs = zip(asked.probes, tried.probe_tokens, strict=True)
    wrong = [text for text, ids in pairs if list(ids) != tokenizer.encode(text, parse_special=True)]
    detail = f"differ from the source's for {wrong[0]!r}" if wrong else "are the source's on every probe"
    yield verdict("token_ids", not wrong, f"They {detail}.")
    if tried.chat_prompt is None:
        yield not_run("template", "The model has no chat template.")
    else:
        yield _template_check(asked, tried.chat_prompt, tokenizer)
    yield _stop_check(tried, opinions, tokenizer)
    if gaps := [gap for opinion in opinions for gap in opinion.gaps]:
        gap, limit = fmean(gaps), limits.max_panel_gap
        detail = f"The source prefers its own tokens by {gap:.3f} nats, against a limit of {limit:g}."
        yield verdict("panel", gap <= limit, detail)


def _judge_in_llama_cpp(
    evidence: Evidence,
    tried: Tried,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer | None,
    limits: Limits,
) -> Judged:
    assert isinstance(evidence.asked, TryInLlamaCpp)
    runtime, replies = evidence.runtime, []
    answers = all(reply.tokens or reply.stopped for reply in tried.replies)
    detail = f"llama.cpp {runtime.version} loads it and {'replies' if answers else 'is silent'}."
    checks = [verdict("runtime", answers, detail)]
    if tokenizer:
        checks += _llama_cpp_checks(evidence.asked, tried, opinions, tokenizer, limits)
        shares = [fmean(gap == 0 for gap in each.gaps) if each.gaps else None for each in opinions]
        replies = [
            Reply(prompt=prompt, text=reply.text, stopped=reply.stopped, source_agreement=share)
            for prompt, reply, share in zip_longest(QUESTIONS, tried.replies, shares)
        ]
    record = RuntimeRecord(name=runtime.name, version=runtime.version, kind="served", replies=replies)
    return runtime_checks(checks, "It needs quantfleet itself to run the source, and it did not."), record


def _serving(served: Served | None) -> Serving | None:
    if served is None:
        return None
    speed = served.tokens_per_second or 0
    return Serving(startup_seconds=served.start_seconds, tokens_per_second=speed, memory=served.weights_bytes)


def _prompt(canary: Canary) -> str:
    if isinstance(content := canary.messages[-1].content, str):
        return content
    return " ".join(getattr(part, "text", f"[{part.type}]") for part in content)


def _canary_checks(asked: ServeInVllm, served: Served, source: Served | None) -> Iterator[Check]:
    """The first canaries are our own QUESTIONS, judged against the source. The recipe's must all be met."""
    met = [canary.is_met_by(answer) for canary, answer in zip(asked.canaries, served.answers, strict=True)]
    stopped = sum(answer.stopped for answer in served.answers)
    if stopped or (source and any(answer.stopped for answer in source.answers)):
        yield verdict("stops", stopped > 0, f"{stopped} of {len(met)} replies ended by themselves.")
    if missed := [number for number, is_met in enumerate(met[len(QUESTIONS) :], 1) if not is_met]:
        answer = served.answers[len(QUESTIONS) + missed[0] - 1]
        got = (answer.refusal or answer.text)[:200]
        yield verdict("panel", False, f"Canary {missed[0]} of the recipe got {got!r}.")
        return
    theirs = zip(asked.canaries, source.answers[: len(QUESTIONS)] if source else (), met, strict=False)
    kept = [is_met for canary, answer, is_met in theirs if canary.is_met_by(answer)]
    if kept or met[len(QUESTIONS) :]:
        detail = f"It gets {sum(kept)} of the {len(kept)} questions that the source gets"
        detail += f", and meets {len(met) - len(QUESTIONS)} canaries."
        yield verdict("panel", 2 * sum(kept) >= len(kept), detail)


def _judge_served(evidence: Evidence, served: Served, record: RuntimeRecord) -> Judged:
    assert isinstance(evidence.asked, ServeInVllm)
    source = evidence.source_trial.served if evidence.source_trial else None
    replies = []
    for number, (canary, answer) in enumerate(zip(evidence.asked.canaries, served.answers, strict=True)):
        text, theirs = answer.refusal or answer.text, source.answers[number].text if source else None
        replies.append(Reply(prompt=_prompt(canary), text=text, stopped=answer.stopped, source_text=theirs))
    refusal = served.answers[0].refusal
    outcome = f", and refuses a chat: {refusal}" if refusal else " and replies."
    detail = f"vLLM {record.version} serves it{outcome}"
    # A model without a chat template refuses chats whatever its weights.
    is_sound = not refusal or (source is not None and source.answers[0].refusal is not None)
    checks = [verdict("runtime", is_sound, detail), *_canary_checks(evidence.asked, served, source)]
    checks += [not_run(n, "vLLM reads the source's own files for it.") for n in ("token_ids", "template")]
    figures = {"serving": _serving(served), "source_serving": _serving(source)}
    record = record.model_copy(update={"kind": "served", "replies": replies, **figures})
    return runtime_checks(checks, "The source gave no answers to compare with."), record


def loader_check(trial: LoadingTrial, version: str) -> Check:
    if trial.error:
        return verdict("runtime", False, trial.error)
    if trial.unsupported:
        return not_run("runtime", trial.unsupported)
    said = f"Loader check only: vLLM {version} took every tensor on a CPU, and served nothing."
    if trial.kl is None:
        detail = f"{said} Logits were not compared. {trial.no_kl_because or ''}"
        return verdict("runtime", True, detail.strip())
    detail = (
        f"{said} Its logits are at KL {trial.kl:.2g} from our decode, against a limit of {_MAX_LOADER_KL}."
    )
    limit = max(_MAX_SIMULATION_KL, _MAX_ROUNDINGS * trial.rounding_kl)
    if (rounded := trial.rounded_kl) is not None:
        detail += f" Rounding activations moves ours by {trial.rounding_kl:.2g}, and its are then at"
        detail += f" {rounded:.2g} from our simulation, against {limit:.2g}."
    return verdict("runtime", trial.kl <= _MAX_LOADER_KL and (rounded or 0) <= limit, detail)


def judge_runtime(
    variant: PlannedVariant,
    evidence: Evidence | None,
    opinions: Sequence[Opinion],
    tokenizer: SourceTokenizer | None,
    limits: Limits,
    options: Vllm,
) -> Judged:
    if evidence is None:
        absent = ABSENT[variant.container.runtime]
        why_not = f"{SKIPPED} the runtime." if "runtime" in variant.gates.skip else absent
        return runtime_checks([], why_not), None
    trial, runtime = evidence.trial, evidence.runtime
    assert trial is not None
    if trial.error:
        failed = verdict("runtime", False, trial.error)
        return runtime_checks([failed], f"It does not load in {runtime.name}."), None
    if isinstance(trial, LlamaCppTrial) and trial.tried:
        return _judge_in_llama_cpp(evidence, trial.tried, opinions, tokenizer, limits)
    named = {"plugins": list(options.plugins), "serve_flags": list(options.serve_flags)}
    record = RuntimeRecord(name=runtime.name, version=runtime.version, kind="loader check", **named)
    if isinstance(trial, ServingTrial) and trial.served:
        return _judge_served(evidence, trial.served, record)
    assert isinstance(trial, LoadingTrial)
    loaded = loader_check(trial, runtime.version)
    checks = runtime_checks([loaded], "Nothing was served: that needs a GPU and a whole vLLM.")
    return checks, None if trial.unsupported else record
