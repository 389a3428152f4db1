"""Plans the text for calibration and evaluation, and refuses too little of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from cluster.errors import InputError
from jobs.planner.rendering import Renderer, render_file
from jobs.planner.request import DataFile, Inputs
from jobs.recipes.recipe import Recipe
from workers.data.prompts import CALIBRATION_PROMPTS, EVALUATION_PROMPTS, Prompt
from workers.model.model import Model
from workers.model.specs import Role
from workers.stages.tokenize import CHARACTERS_PER_TOKEN, join_texts
from workers.tokenizer import SourceTokenizer

Purpose = Literal["calibration", "evaluation"]
_TOKENS_FOR_A_COLUMN, _MOST_GROWN_TOKENS = 8, 2**18
_PASSAGE = 200  # Characters in a row that two unrelated texts would not share.


@dataclass(frozen=True)
class Corpus:
    """Text from `files`, or else written by the source model from `prompts`."""

    purpose: Purpose
    width: int
    count: int
    files: tuple[DataFile, ...] = ()
    # Each file's, with chats rendered. As UTF-8, so that models with one text file share its bytes.
    texts: tuple[bytes, ...] = field(default=(), compare=False, repr=False)
    has_chats: tuple[bool, ...] = ()
    weights: tuple[float, ...] = ()
    prompts: tuple[tuple[int, ...], ...] = ()
    warnings: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def tokens(self) -> int:
        return self.count * self.width

    @property
    def file_names(self) -> str:
        return ", ".join(file.name for file in self.files)


def prompt_texts(tokenizer: SourceTokenizer | None, prompts: Sequence[Prompt], **switches: bool) -> list[str]:
    requests = [prompt.text for prompt in prompts if prompt.is_request]
    if tokenizer and tokenizer.chat_template:
        asked = iter(
            tokenizer.render_prompts([[{"role": "user", "content": r}] for r in requests], **switches)
        )
    else:
        asked = (f"Question: {request}\nAnswer:" for request in requests)
    return [next(asked) if prompt.is_request else prompt.text for prompt in prompts]


def prompt_tokens(
    model: Model, prompts: Sequence[Prompt], width: int, **switches: bool
) -> list[tuple[int, ...]]:
    texts = prompt_texts(tokenizer := model.tokenizer, prompts, **switches)
    # The second half is what gets scored, and must be the model's own.
    return [tuple(tokenizer.encode(text, parse_special=True)[: width // 2]) or (0,) for text in texts]


def _count_tokens(model: Model, text: str, wanted: int, parse_special: bool) -> int:
    """Stops early once there are enough."""
    count, step = 0, 2**16
    for start in range(0, len(text), step):
        count += len(model.tokenizer.encode(text[start : start + step], parse_special=parse_special))
        if count >= wanted:
            break
    return count


def asked_for(recipe: Recipe, purpose: Purpose) -> tuple[int, int]:
    """The width of a window, and the tokens in all."""
    if purpose == "calibration":
        return recipe.window_tokens, recipe.calibration_tokens
    return recipe.eval_window_tokens or recipe.window_tokens, recipe.eval_tokens


def with_grown_calibration(inputs: Inputs, model: Model) -> Inputs:
    """A Hessian needs several tokens for each column, and an expert sees only its share of them."""
    request, sparsity = inputs.request, model.experts // model.active_experts
    matrices = (spec for spec in model.tensors if spec.role == Role.MATRIX and spec.is_reached)
    widest = max((spec.shape[-1] * (1 if spec.expert is None else sparsity) for spec in matrices), default=0)
    tokens = max(request.recipe.calibration_tokens, min(_TOKENS_FOR_A_COLUMN * widest, _MOST_GROWN_TOKENS))
    recipe = request.recipe.model_copy(update={"calibration_tokens": tokens})
    return replace(inputs, request=request.model_copy(update={"recipe": recipe}))


def corpus_size(inputs: Inputs, purpose: Purpose, context_length: int) -> tuple[int, int]:
    """The width of a window, and how many are wanted."""
    window, wanted = asked_for(inputs.request.recipe, purpose)
    width = min(window, context_length, wanted)
    return width, wanted // width


def corpus_of_files(
    inputs: Inputs,
    purpose: Purpose,
    paths: Sequence[str],
    weights: Sequence[float],
    width: int,
    renderer: Renderer,
    count_tokens: Callable[[str, int, bool], int],
) -> Corpus:
    _, wanted = asked_for(recipe := inputs.request.recipe, purpose)
    count = wanted // width
    files = tuple(inputs.request.texts[path] for path in paths)
    read = [render_file(inputs, renderer, path, wanted, spread=purpose == "calibration") for path in paths]
    texts, has_chats, warnings = zip(*read, strict=True)
    available = sum(
        count_tokens(text.decode(), wanted, recipe.parse_special or chats)
        for text, chats in zip(texts, has_chats, strict=True)
    )
    least = min(count, 2) * width
    if available < least:
        raise InputError(
            f"Too little {purpose} text: {', '.join(paths)} gives {available:,} tokens, and at least "
            f"{least:,} are needed. Add text, choose windows of under {width:,} tokens, "
            "or leave the file out and the model writes its own."
        )
    count, said = min(count, available // width), tuple(filter(None, warnings))
    return Corpus(purpose, width, count, files, texts, has_chats, tuple(weights), warnings=said)


def plan_corpus(
    inputs: Inputs, model: Model, purpose: Purpose, paths: Sequence[str], weights: Sequence[float] = ()
) -> Corpus:
    width, count = corpus_size(inputs, purpose, model.description.context_length)
    if paths:
        counting = partial(_count_tokens, model)
        return corpus_of_files(inputs, purpose, paths, weights, width, lambda: model.tokenizer, counting)
    prompts = CALIBRATION_PROMPTS if purpose == "calibration" else EVALUATION_PROMPTS
    rendered = prompt_tokens(model, prompts[:count], width)
    return Corpus(purpose, width, count, prompts=tuple(rendered[i % len(rendered)] for i in range(count)))


def shares_text(calibration: Corpus, evaluation: Corpus) -> bool:
    """Whether passages from the part of the evaluation text that is used are in the calibration text."""
    seen, scored = (join_texts([text.decode() for text in each.texts]) for each in (calibration, evaluation))
    scored = scored[: evaluation.tokens * CHARACTERS_PER_TOKEN // 4]
    starts = range(0, max(len(scored) - _PASSAGE, 1), max(_PASSAGE, len(scored) // 64))
    passages = (scored[start : start + _PASSAGE] for start in starts)
    found = [passage in seen for passage in passages if len(set(passage)) > 4]
    # Different chats share the template's boilerplate.
    return sum(found) > (len(found) / 2 if any(evaluation.has_chats) else 0)
