"""What a vision tower declares: the settings that llama.cpp can follow, its keys, and its tensors."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from workers.containers.gguf.header import Metadata
from workers.model.config import MAX_BLOCKS

Size = Annotated[int, Field(gt=0, lt=2**20)]
Depth = Annotated[int, Field(gt=0, le=MAX_BLOCKS)]
Small = Annotated[float, Field(gt=0, lt=1)]
Gelu = Literal["gelu_pytorch_tanh"]
_Level = Annotated[float, Field(ge=-255, le=255)]
_Spread = Annotated[float, Field(ge=1e-6, le=255)]


def _channels_first(matrix: np.ndarray) -> np.ndarray:
    side = round((matrix.shape[1] / 3) ** 0.5)
    return matrix.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)


# By name, so that a task can state one.
CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.atleast_1d,
    "plus one": lambda tensor: tensor + 1,
    "first frame": lambda kernel: kernel[:, :, 0],
    "second frame": lambda kernel: kernel[:, :, 1],
    "channels first": _channels_first,
}


class Wanted(NamedTuple):
    source: str  # Without `model.`.
    name: str  # In the file.
    shape: tuple[int, ...]  # In the source.
    change: str = "none"
    is_matrix: bool = False  # Only these take the file's type. The rest are F32.


def linear(source: str, name: str, outputs: int, inputs: int) -> Iterator[Wanted]:
    yield Wanted(f"{source}.weight", f"{name}.weight", (outputs, inputs), is_matrix=True)
    yield Wanted(f"{source}.bias", f"{name}.bias", (outputs,))


def layer_norm(source: str, name: str, width: int) -> Iterator[Wanted]:
    return (Wanted(f"{source}.{part}", f"{name}.{part}", (width,)) for part in ("weight", "bias"))


class Processor(BaseModel):
    """The image processor's settings."""

    do_rescale: Literal[True] = True
    rescale_factor: float = Field(1 / 255, gt=1 / 255.01, lt=1 / 254.99)
    image_mean: tuple[_Level, _Level, _Level]
    image_std: tuple[_Spread, _Spread, _Spread]


class Tower(BaseModel):
    """Fields are `vision_config`'s, with transformers' defaults. A Literal is what llama.cpp assumes."""

    projector_type: ClassVar[str]
    caveat: ClassVar[str | None] = None  # Where llama.cpp differs from the source, whatever the file says.

    text_width: int
    processor: Processor
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    patch_size: Size = 16

    def refusal(self) -> str | None:
        """Why llama.cpp would run it wrongly."""
        return None

    @abstractmethod
    def settings(self) -> Metadata:
        """Its own keys under `clip.vision.`."""

    @abstractmethod
    def tensors(self) -> Iterator[Wanted]: ...
