"""Outputs: the things that tasks make, each named by the hash of everything that decides it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from cluster.blobs import Blob, Blobs
from cluster.documents import Document, Value, digest_of

V = TypeVar("V", bound=Value)


class Ref(Value):
    """A field of one output that stands for the result of another."""

    key: str

    def __hash__(self) -> int:
        return hash(self.key)


class Result(Document):
    """The record of a finished output. It is written after its blobs, and only it means done."""

    key: str = ""  # The output's, so that a record in the wrong place is not believed.
    value: dict[str, Any]
    blobs: tuple[Blob, ...]

    def read(self, kind: type[V]) -> V:
        """`kind` may have only some of the fields that were stored."""
        return kind.model_validate(self.value, extra="ignore")


@dataclass(frozen=True)
class Done:
    """What a finished task reports to the driver."""

    results: dict[str, Result]
    seconds: float
    node: str
    gpus: int


@dataclass(frozen=True)
class Context:
    """What a task is given to work with."""

    blobs: Blobs
    inputs: Mapping[str, Result]
    threads: int = 1
    gpus: tuple[int, ...] = ()  # CUDA indices of the GPUs that Ray assigned.
    _loaded: dict[tuple[str, type], Any] = field(default_factory=dict)

    def load(self, ref: Ref, kind: type[V]) -> V:
        if (ref.key, kind) not in self._loaded:
            self._loaded[ref.key, kind] = self.inputs[ref.key].read(kind)
        return self._loaded[ref.key, kind]


class Output(Value):
    """Every field enters the key, so a new setting cannot be forgotten.

    Any `Ref` or `Blob` among the fields is an input. Making an output twice is harmless.
    """

    stage: ClassVar[str]
    revision: ClassVar[int] = 1  # Raise this when the same fields would give another result.
    cached: ClassVar[bool] = True

    @cached_property
    def key(self) -> str:
        return f"{self.stage}/{digest_of([type(self).__name__, self.revision, self])}"

    def fields(self) -> dict[str, Any]:
        """For making a changed copy. `model_copy` would carry the old key along."""
        return {name: getattr(self, name) for name in type(self).model_fields}

    def make(self, context: Context) -> Value:
        raise NotImplementedError

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Value]]:
        """Make one task's missing outputs, yielding each as it is done so that a crash loses little.

        Outputs that share work replace this. The others only have `make`.
        """
        return ((output, output.make(context)) for output in batch)
