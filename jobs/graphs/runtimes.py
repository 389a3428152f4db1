"""The verify stage of a graph: each file's structure, and each variant in its runtime, if installed."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeVar

from cluster import settings
from cluster.documents import fingerprint
from cluster.graph import Task
from cluster.outputs import Ref
from jobs.graphs import needs
from jobs.graphs.draft import Draft
from jobs.graphs.exports import Exported, add_export
from jobs.graphs.passes import add_whole_pass
from jobs.graphs.tokens import given_tokens
from jobs.graphs.units import QuantizeTasks
from jobs.planner.corpus import prompt_tokens
from jobs.planner.solvers import VariantPlanner
from jobs.policy.rules import Choice
from jobs.recipes.checks import Vllm
from workers.containers.gguf.tokenizer import tokenizer_probes
from workers.data.prompts import QUESTIONS, SAMPLE_CHAT, Prompt
from workers.model.model import Model
from workers.runtimes.canaries import Canary, Message
from workers.runtimes.llama_cpp import find_llama_cpp
from workers.runtimes.runtime import Runtime
from workers.runtimes.vllm import can_serve, find_vllm
from workers.stages.replies import JudgeReplies
from workers.stages.structure import CheckStructure
from workers.stages.verify import (
    LlamaCppTrial,
    LoadingTrial,
    LoadInVllm,
    OurDecode,
    ServeInVllm,
    ServingTrial,
    Trial,
    TryInLlamaCpp,
)

T = TypeVar("T", bound=Trial)
_REPLY_TOKENS = 48
_LOADER_TOKENS = 32


@dataclass(frozen=True)
class Evidence:
    """What a runtime made of a variant. The trial is None while the draft waits for it."""

    runtime: Runtime
    trial: Trial | None
    asked: TryInLlamaCpp | ServeInVllm | LoadInVllm
    source_trial: ServingTrial | None = None
    opinions: Ref | None = None


@lru_cache(maxsize=4)
def _find(runtime: str, *_settings: str | None) -> Runtime | None:
    return {"llama.cpp": find_llama_cpp, "vLLM": find_vllm}[runtime]()


def _trial(draft: Draft, ref: Ref, kind: type[T]) -> T | None:
    """A failure may have been the node's, so each job tries it once more."""
    stored = draft.cache.find([ref.key]).get(ref.key) if draft.is_exact else None
    if stored and ((found := stored.read(Trial)).error or found.picture_error):
        draft.cache.doubt(ref.key)
    return draft.result(ref, kind)


def _prompts(model: Model) -> tuple[tuple[int, ...], ...]:
    if not model.can_run:
        return ((1, 2, 3),)
    questions = [Prompt(text, True) for text in QUESTIONS]
    return tuple(prompt_tokens(model, questions, model.description.context_length, enable_thinking=False))


def _in_llama_cpp(draft: Draft, export: Exported, runtime: Runtime) -> Evidence:
    model, variant = draft.model, export.variant
    room = model.description.context_length // 2 if model.can_run else 4
    output = TryInLlamaCpp(
        files=export.files,
        version=runtime.version,
        runtime=runtime,
        probes=tokenizer_probes(model.tokenizer) if model.can_run else (),
        prompts=_prompts(model),
        chat=SAMPLE_CHAT
        if model.can_run and model.tokenizer.chat_template and "template" not in variant.gates.skip
        else (),
        max_tokens=min(_REPLY_TOKENS, room),
        projector=None if "picture" in variant.gates.skip else export.projector,
    )
    required = needs.running_llama_cpp(variant.size)
    if output.projector:
        required = needs.with_a_tower(required)
    task = Task("verify", f"{variant.name} in llama.cpp", required)
    trial = _trial(draft, draft.graph.add(output, task), LlamaCppTrial)
    if not (trial and trial.tried and model.can_run and draft.recipe.eval_tokens):
        return Evidence(runtime, trial, output)
    rows = [prompt + reply.tokens for prompt, reply in zip(output.prompts, trial.tried.replies, strict=True)]
    tokens = given_tokens(draft, rows)
    judge = JudgeReplies(
        network=model.network,
        weights=draft.source_weights(model.around_head),
        device="cpu",
        tokens=tokens.shards[0],
        spans=tuple((len(prompt), len(row)) for prompt, row in zip(output.prompts, rows, strict=True)),
        head_inputs=add_whole_pass(draft, tokens, "source", draft.source_range),
        stop_ids=model.tokenizer.stop_ids,
    )
    required = needs.scoring(model, len(rows), tokens.corpus.width, "cpu")
    opinions = draft.graph.add(judge, Task("verify", f"replies of {variant.name}", required))
    return Evidence(runtime, trial, output, opinions=opinions)


def _served(tasks: QuantizeTasks, export: Exported, runtime: Runtime, options: Vllm) -> Evidence:
    draft, variant = tasks.draft, export.variant
    direct = partial(Canary, chat_template_kwargs={"enable_thinking": False})
    questions = (direct(messages=[Message(role="user", content=q)], expect=a) for q, a in QUESTIONS.items())
    canaries = (*questions, *options.canaries)

    def serve(folder: Exported, label: str) -> tuple[ServeInVllm, ServingTrial | None]:
        output = ServeInVllm(
            files=folder.files | folder.side_files,
            version=runtime.version,
            runtime=runtime,
            plugins=options.plugins,
            flags=options.serve_flags,
            canaries=canaries,
            device=draft.device,
        )
        task = Task("verify", f"{label} in vLLM", needs.serving_in_vllm(folder.variant.size, draft.device))
        return output, _trial(draft, draft.graph.add(output, task), ServingTrial)

    output, trial = serve(export, variant.name)
    source_trial = None
    if options.serve_source:
        plain = variant.settings.model_copy(update={"kv_cache": None})
        planner = VariantPlanner(draft.inputs, draft.model, plain, variant.tensor_map, None)
        as_saved = {
            t.slot.name: Choice(draft.model.source_type(t.spec), "the source")
            for t in variant.tensors.values()
        }
        twin = replace(planner.with_types(as_saved), attachments=variant.attachments)
        label = f"the source of {variant.name}"
        source_trial = serve(add_export(tasks, twin, label), label)[1]
    return Evidence(runtime, trial, output, source_trial)


def _loaded(draft: Draft, export: Exported, runtime: Runtime, options: Vllm) -> Evidence:
    model, variant = draft.model, export.variant
    tokens = sum(_prompts(model), ())[:_LOADER_TOKENS]

    def ours(label: str, *, rounding: bool) -> OurDecode:
        weights = partial(export.weights, rounding=rounding)
        head_inputs = add_whole_pass(draft, given_tokens(draft, [tokens]), label, weights)
        return OurDecode(network=model.network, weights=weights(None), head_inputs=head_inputs)

    label = f"variant {variant.name}"
    output = LoadInVllm(
        files=export.files | export.side_files,
        version=runtime.version,
        runtime=runtime,
        plugins=options.plugins,
        tokens=tokens,
        ours=ours(label, rounding=False) if model.can_run else None,
        ours_rounded=ours(label, rounding=True) if model.can_run and variant.rounds_activations else None,
    )
    wheels = fingerprint(
        [file.identity for name, file in variant.attachments.items() if name.endswith(".whl")]
    )
    task = Task("verify", f"vLLM's loader ({wheels[:8]})", needs.loading_in_vllm(2 * model.parameters))
    return Evidence(runtime, _trial(draft, draft.graph.add(output, task), LoadingTrial), output)


def add_runtime(tasks: QuantizeTasks, export: Exported) -> Evidence | None:
    draft, name = tasks.draft, export.variant.container.runtime
    if "runtime" in export.variant.gates.skip:
        return None
    runtime = _find(name, *map(os.environ.get, ("QUANTFLEET_LLAMA_CPP", "QUANTFLEET_VLLM", "PATH")))
    if runtime is None:
        return None
    if name == "llama.cpp":
        return _in_llama_cpp(draft, export, runtime)
    options = draft.recipe.vllm or Vllm()
    if can_serve(runtime) and (draft.device == "cuda" or settings.flag("QUANTFLEET_VLLM_SERVES_ON_CPU")):
        return _served(tasks, export, runtime, options)
    return _loaded(draft, export, runtime, options)


def add_structure_checks(draft: Draft, export: Exported) -> list[Ref]:
    variant = export.variant
    required = needs.decoding(*(tensor.spec for tensor in variant.tensors.values()))
    return [
        draft.graph.add(
            CheckStructure(file=export.files[file.name], container=variant.container, expected=file.table),
            Task("verify", f"structure of {variant.name}/{file.name}", required),
        )
        for file in variant.files
        if "structure" not in variant.gates.skip
    ]
