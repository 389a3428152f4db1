"""What models are asked, as prompts.yaml lists and explains it."""

from pathlib import Path
from typing import NamedTuple

import yaml

_LISTED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


class Prompt(NamedTuple):
    text: str
    is_request: bool


def _prompts(purpose: str) -> tuple[Prompt, ...]:
    return tuple(Prompt(text, kind == "request") for item in _LISTED[purpose] for kind, text in item.items())


CALIBRATION_PROMPTS = _prompts("calibration")
EVALUATION_PROMPTS = _prompts("evaluation")
QUESTIONS: dict[str, str] = _LISTED["questions"]
SAMPLE_CHAT: tuple[dict[str, str], ...] = tuple(_LISTED["sample_chat"])
TOKENIZER_PROBES: tuple[str, ...] = tuple(_LISTED["tokenizer_probes"])
