"""What every container does: name tensors, lay them out in files to the byte, and read them back."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from cluster.documents import Value
from cluster.outputs import Context
from workers.containers.gguf.transforms import Share, Transform
from workers.model.model import Model
from workers.model.specs import TensorSpec
from workers.model.stacks import unstack
from workers.tensors import ReadRange, StoredTensor, TensorEntry, TensorInfo

if TYPE_CHECKING:
    import torch

Activations = Literal["fp8", "fp8 groups", "int8", "nvfp4"]
Cached = Literal["keys", "values"]  # As a Field, the scale that they are cached under.
Field = Literal["rows", "codes", "scales", "zero points", "multiplier", "divisor", "input divisor"] | Cached


@dataclass(frozen=True)
class TensorType:
    type: str
    is_scaled: bool = field(default=False, kw_only=True)  # It has a tensor scale.
    activations: Activations | None = field(default=None, kw_only=True)  # How runtimes round its inputs.
    # It is the output matrix of an attention whose cache is FP8, and that cache's scales are kept beside it.
    scales_cache: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Slot:
    """Where a container puts one tensor, and in what form."""

    spec: TensorSpec
    name: str  # In the files.
    transform: Transform | None = None
    is_stacked: bool = False  # A block's experts share the name.
    no_scale_because: str | None = None  # Set if the runtime would mishandle a tensor scale here.
    others: tuple["Slot", ...] = ()  # Where the rest of its rows go. Then each transform is a Share.

    @property
    def key(self) -> str:
        return f"{self.name}[{self.spec.expert}]" if self.is_stacked else self.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.transform.gguf_shape(self.spec.shape) if self.transform else self.spec.shape

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.transform, Share) and self.transform.is_transposed

    @property
    def is_reached(self) -> bool:
        """Whether calibration sees its inputs. A transposed matrix has others than the model's."""
        return self.spec.is_reached and not self.is_transposed


@dataclass(frozen=True, eq=False)
class TensorMap:
    """Which of a model's tensors a container holds, and under what names."""

    model: Model
    slots: dict[str, Slot]  # By TensorSpec.name.
    dropped: dict[str, str] = field(default_factory=dict)  # Tensors that it has no place for, and why.
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def stacks(self) -> dict[str, list[Slot]]:
        """By name in the files: one tensor, or all the experts that share it."""
        stacks: dict[str, list[Slot]] = {}
        for slot in (each for first in self.slots.values() for each in (first, *first.others)):
            stacks.setdefault(slot.name, []).append(slot)
        return stacks

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.stacks)

    def shape(self, name: str) -> tuple[int, ...]:
        stack = self.stacks[name]
        return (len(stack), *stack[0].shape) if stack[0].is_stacked else stack[0].shape

    def apart(self, entries: Iterable[TensorEntry]) -> Iterator[TensorEntry]:
        """A file's entries, with one for each Slot.key."""
        for entry in entries:
            is_stacked = entry.name in self.stacks and self.stacks[entry.name][0].is_stacked
            yield from unstack(entry) if is_stacked else [entry]


class Filling(NamedTuple):
    """Says that an entry of a file holds one field of some tensors' encodings."""

    field: Field
    slot: str  # By Slot.name, so it may stand for a stack of experts.


@dataclass(frozen=True)
class PlannedFile:
    name: str
    header_parts: tuple[bytes, ...]  # Variants share the large ones.
    table: tuple[TensorInfo, ...]
    size: int

    @property
    def header(self) -> bytes:
        return b"".join(self.header_parts)


@dataclass(frozen=True)
class Layout:
    files: list[PlannedFile]
    contents: dict[str, Filling | tuple[float, ...]]  # By the name of each entry.
    sizes: dict[str, int]  # By Slot.name: the bytes that stand for that tensor.
    extras: dict[TensorInfo, str] = field(default_factory=dict)  # Other entries, and what they are.
    side_files: dict[str, bytes] = field(default_factory=dict)


class Naming(NamedTuple):
    """What files are called, and where they are split."""

    release: str
    variant: str
    split_size: int
    file_type: int  # llama.cpp's number for the mix.


class Container(Value):
    """A value, so that it can be part of a task."""

    name: str
    runtime: ClassVar[str]
    decoder: ClassVar[str]  # For a manifest: what reads the files back.
    recipe_keys: ClassVar[tuple[str, ...]]  # Those that only this container uses.
    rounds_inputs: ClassVar[bool] = False  # Its runtime rounds every quantized matrix's inputs to eight bits.

    @abstractmethod
    def map_tensors(self, model: Model, *, text_only: bool) -> TensorMap:
        """Refuses a model that the runtime could not load, or would run wrongly."""

    @abstractmethod
    def lay_out(self, tensor_map: TensorMap, types: Mapping[str, TensorType], naming: Naming) -> Layout:
        """`types` are by Slot.name."""

    @abstractmethod
    def read_header(self, read: ReadRange, size: int, where: str) -> list[TensorEntry]:
        """The entries in file order."""

    def scales_type(self, model: Model) -> str | None:
        """The float type of scales, where files keep them apart from the codes."""
        return None

    @abstractmethod
    def decode(self, tensors: Mapping[str, StoredTensor], key: str, context: Context) -> Iterator[np.ndarray]:
        """Runs of float32 rows, as a runtime computes with them."""

    @abstractmethod
    def decode_on(
        self, device: "torch.device", tensors: Mapping[str, StoredTensor], key: str, context: Context
    ) -> Iterator["torch.Tensor"]:
        """The same, decoded where they will be used."""

    def input_scale(self, tensors: Mapping[str, StoredTensor], key: str, context: Context) -> float:
        """The tensor scale that a runtime rounds a matrix's inputs under."""
        return 1.0

    def cache_scale(
        self, tensors: Mapping[str, StoredTensor], key: str, of: Cached, context: Context
    ) -> float:
        """The scale that a runtime caches keys or values under. `key` is of the attention's output matrix."""
        return 1.0

    def problems(
        self, added: Iterable[str], tensors: Mapping[str, StoredTensor], context: Context
    ) -> Iterable[str]:
        """Why the runtime would refuse or misread a file. `added` are the entries that the source lacks."""
        return ()
