"""Every tensor of a source, accounted for."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cluster.errors import InputError
from workers.model.specs import TensorSpec
from workers.tensors import TensorEntry

NOT_IN_CONFIG = "its config has no place for it, so transformers ignores it"


@dataclass(frozen=True)
class Checkpoint:
    tensors: list[TensorSpec]  # The language model's.
    entries: dict[str, TensorEntry]  # By TensorSpec.name, for `others` too.
    others: list[TensorSpec] = field(default_factory=list)  # Towers and the like, known by their names.
    # These four are keyed by a tensor's name in the source's files.
    cuts: dict[str, list[TensorEntry]] = field(default_factory=dict)  # The matrices that a stack is read as.
    spellings: dict[str, str] = field(default_factory=dict)  # The name that the config's class expects.
    dropped: dict[str, str] = field(default_factory=dict)  # Why it is in no release.
    tied_copies: dict[str, TensorEntry] = field(default_factory=dict)  # A saved tensor that must equal it.


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def no_place_for(names: list[str], model: str, model_type: str) -> InputError:
    return InputError(
        f"{model} has tensors that its architecture ({model_type}) has no place for: {some(names)}. "
        "Correct config.json, or name them in --drop-tensors."
    )


def check_complete(missing: list[str], model: str) -> None:
    if missing:
        raise InputError(
            f"The weights of {model} are incomplete: its config calls for {some(missing)}. "
            "Copy the model again, or correct the config."
        )


def check_shapes(shapes: Iterable[tuple[str, tuple[int, ...], tuple[int, ...]]], model: str) -> None:
    for name, found, wanted in shapes:
        if found != wanted:
            raise InputError(
                f"{name} of {model} has shape {list(found)}, but its config calls for {list(wanted)}. "
                "The config and the weights must come from the same model."
            )
