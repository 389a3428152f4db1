"""What solvers need of a format: round these columns, decode them, pack them."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.formats import Format

if TYPE_CHECKING:
    from torch import Tensor


class Codec(ABC):
    """Packed rows are uint8 [rows, row_bytes]. Callers check shapes."""

    has_gpu_kernels = False  # Without them, a codec ignores `gpu`.

    def __init__(self, fmt: Format, tensor_scale: float, gpu: str | None) -> None:
        self.fmt, self.tensor_scale, self.gpu = fmt, tensor_scale, gpu

    @abstractmethod
    def encode(self, weight: NDArray[np.float32], importance: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Round weight [rows, columns] for the least error weighted by importance [columns], and pack it."""

    @abstractmethod
    def decode(self, packed: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return what packed rows stand for, before the tensor scale."""

    @abstractmethod
    def decode_tensor(self, packed: "Tensor") -> "Tensor":
        """Return the same numbers, computed on the device that holds the contiguous rows."""


class FeedbackCodec(Codec):
    """One that rounds a few columns at a time, which error feedback needs."""

    rows_at_once = 1

    @abstractmethod
    def largest_value(self) -> float:
        """The magnitude at which values saturate, before the tensor scale."""

    @abstractmethod
    def round(
        self, values: "Tensor", carry: "Tensor", importance: "Tensor", order: "Tensor | None" = None
    ) -> tuple["Tensor", "Tensor"]:
        """Round columns from left to right. Return codes [any, blocks, ...], and what they decode to.

        values: float32 [a multiple of rows_at_once, whole blocks], already divided by the tensor scale.
        carry: float32 [width, width]. Column j > i loses carry[i, j] times (value - decoded) of column i.
        importance: float32 [width], what each column's squared error costs.
        order: int64 [width], where each column lies in the file, if they are not in its order.
        """

    @abstractmethod
    def pack(self, codes: "Tensor", order: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Pack the codes of whole rows, of which column order[i] was the i-th to be rounded."""
