"""Judges a GGUF by what llama.cpp made of it."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean

from jobs.graphs.runtimes import Evidence
from jobs.releases.gates import Judged, Limits, not_run, runtime_checks, verdict
from jobs.releases.manifest import Check, Reply, RuntimeRecord
from workers.data.prompts import QUESTIONS
from workers.runtimes.llama_cpp import Tried
from workers.stages.replies import Opinion
from workers.stages.verify import TryInLlamaCpp
from workers.tokenizer import SourceTokenizer


def _template_check(asked: TryInLlamaCpp, rendered: str, tokenizer: SourceTokenizer) -> Check:
    template, bos = str(tokenizer.chat_template), tokenizer.tokens[tokenizer.special_ids["bos"]]
    if "strftime_now" in template or "date_string" in template:
        return not_run("template", "The template prints the date.")
    # llama.cpp turns thinking on where a template has the switch.
    ours = [tokenizer.render_prompt(asked.chat, **more) for more in ({}, {"enable_thinking": True})]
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


def judge_in_llama_cpp(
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
    return runtime_checks(checks, "It needs the source to be run, and it was not."), record
