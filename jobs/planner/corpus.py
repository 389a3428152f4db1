"""Plans the text for calibration and evaluation, and refuses too little of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cluster.errors import InputError
from jobs.planner.model import Model
from jobs.planner.request import DataFile, Inputs
from workers.data.prompts import CALIBRATION_PROMPTS, EVALUATION_PROMPTS, Prompt
from workers.stages.calibrate import CHARACTERS_PER_TOKEN, join_texts
from workers.tokenizer.chat import render_chat

Purpose = Literal["calibration", "evaluation"]
_PASSAGE = 200  # Characters in a row that two unrelated texts would not share.


@dataclass(frozen=True)
class Corpus:
    """Text from `files`, or else written by the source model from `prompts`."""

    purpose: Purpose
    width: int
    count: int
    files: tuple[DataFile, ...] = ()
    prompts: tuple[tuple[int, ...], ...] = ()

    @property
    def tokens(self) -> int:
        return self.count * self.width

    @property
    def file_names(self) -> str:
        return ", ".join(file.name for file in self.files)


def _prompt_tokens(model: Model, prompt: Prompt, width: int) -> tuple[int, ...]:
    tokenizer, text = model.tokenizer, prompt.text
    if prompt.is_request and tokenizer.chat_template:
        text = render_chat(
            tokenizer.chat_template, [{"role": "user", "content": text}], tokenizer.special_texts
        )
    elif prompt.is_request:
        text = f"Question: {text}\nAnswer:"
    # The second half is what gets scored, and must be the model's own.
    return tuple(tokenizer.encoder.encode(text, parse_special=True)[: width // 2]) or (0,)


def _count_tokens(model: Model, text: str, wanted: int, parse_special: bool) -> int:
    """Stops early once there are enough."""
    count, step = 0, 2**16
    for start in range(0, len(text), step):
        count += len(model.tokenizer.encoder.encode(text[start : start + step], parse_special=parse_special))
        if count >= wanted:
            break
    return count


def _joined(inputs: Inputs, files: Sequence[DataFile]) -> str:
    return join_texts([inputs.contents[file.content].decode() for file in files])


def plan_corpus(inputs: Inputs, model: Model, purpose: Purpose, paths: Sequence[str]) -> Corpus:
    recipe = inputs.request.recipe
    wanted = recipe.calibration_tokens if purpose == "calibration" else recipe.eval_tokens
    width = min(recipe.window_tokens, model.architecture.context_length, wanted)
    count = wanted // width
    if not paths:
        prompts = CALIBRATION_PROMPTS if purpose == "calibration" else EVALUATION_PROMPTS
        rendered = [_prompt_tokens(model, prompt, width) for prompt in prompts[:count]]
        return Corpus(purpose, width, count, prompts=tuple(rendered[i % len(rendered)] for i in range(count)))
    files = tuple(inputs.request.texts[path] for path in paths)
    available = sum(
        _count_tokens(model, _joined(inputs, [file]), wanted, recipe.parse_special) for file in files
    )
    least = min(count, 2) * width
    if available < least:
        raise InputError(
            f"Too little {purpose} text: {', '.join(paths)} gives {available:,} tokens, and at least "
            f"{least:,} are needed. Add text, or leave the file out and the model writes its own."
        )
    return Corpus(purpose, width, min(count, available // width), files=files)


def shares_text(inputs: Inputs, calibration: Corpus, evaluation: Corpus) -> bool:
    """Whether passages from the part of the evaluation text that is used are in the calibration text."""
    seen = _joined(inputs, calibration.files)
    scored = _joined(inputs, evaluation.files)[: evaluation.tokens * CHARACTERS_PER_TOKEN // 4]
    starts = range(0, max(len(scored) - _PASSAGE, 1), max(_PASSAGE, len(scored) // 64))
    passages = (scored[start : start + _PASSAGE] for start in starts)
    return bool(scored) and any(passage in seen for passage in passages if len(set(passage)) > 4)
