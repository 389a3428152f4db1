"""Every tensor of a source, accounted for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cluster.errors import InputError
from workers.model.specs import TensorSpec
from workers.tensors import TensorEntry


@dataclass(frozen=True)
class Checkpoint:
    tensors: list[TensorSpec]  # The language model's.
    entries: dict[str, TensorEntry]  # By TensorSpec.name, for `others` too.
    others: list[TensorSpec] = field(default_factory=list)  # Towers and the like, known by their names.
    # The rest is by the names in the files.
    cuts: dict[str, list[TensorEntry]] = field(default_factory=dict)  # What a tensor is read as instead.
    respelled: dict[str, str] = field(default_factory=dict)  # Names whose prefix does not suit the config.
    dropped: dict[str, str] = field(default_factory=dict)  # And why.
    tied_copy: TensorEntry | None = None  # A saved head that the config says equals the embeddings.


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


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], entries: Mapping[str, TensorEntry], model: str
) -> None:
    for name, entry in entries.items():
        if entry.shape != shapes.get(name, entry.shape):
            raise InputError(
                f"{entry.name} of {model} has shape {list(entry.shape)}, but its config "
                f"calls for {list(shapes[name])}. The config and the weights must come from the same model."
            )
