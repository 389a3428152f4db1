"""The codecs that need no search: they narrow float32 to the nearest F16 or BF16, and saturate."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels.codec import Codec
from quantfleet_kernels.formats import FP16
from quantfleet_kernels.jit import kernel, read_only
from quantfleet_kernels.points import grid_points

if TYPE_CHECKING:
    from torch import Tensor

_INFINITY = 0x7F800000
_F16_LARGEST = 0x477FE000  # These three are float32 bit patterns.
_F16_SMALLEST_NORMAL = 0x38800000
_BF16_LARGEST = 0x7F7F0000
_F16_NAN = 0x7E00
_BF16_NAN = 0x7FC0


class FloatCodec(Codec):
    def encode(self, weight: NDArray[np.float32], importance: NDArray[np.float32]) -> NDArray[np.uint8]:
        """Ties go to even, and NaN stays NaN."""
        if self.fmt.name == "F32":
            return np.array(weight, order="C").view(np.uint8)
        values = read_only(weight).reshape(-1)
        halves = np.empty(weight.shape, np.uint16)
        if self.fmt.name == "F16":
            narrow_to_f16(values, values.view(np.uint32), halves.reshape(-1))
        else:
            narrow_to_bf16(values.view(np.uint32), halves.reshape(-1))
        return halves.view(np.uint8)

    def decode(self, packed: NDArray[np.uint8]) -> NDArray[np.float32]:
        if self.fmt.name == "BF16":
            return np.left_shift(packed.view("<u2"), 16, dtype=np.uint32).view(np.float32)
        return grid_points(packed.view("<u2"), FP16) if self.fmt.name == "F16" else packed.view("<f4").copy()

    def decode_tensor(self, packed: "Tensor") -> "Tensor":
        import torch

        stored = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[self.fmt.name]
        return packed.view(stored).float()


@kernel
def narrow_to_f16(values: NDArray[np.float32], words: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    for index in range(len(words)):
        unsigned = np.int32(words[index] & 0x7FFFFFFF)
        size = min(unsigned, np.int32(_F16_LARGEST))
        normal = np.int32(size + 0xFFF + ((size >> 13) & 1) - ((127 - 15) << 23)) >> 13
        subnormal = np.int32(np.rint(min(np.float32(1), abs(values[index])) * np.float32(2**24)))
        half = subnormal if size < _F16_SMALLEST_NORMAL else normal
        out[index] = (_F16_NAN if unsigned > _INFINITY else half) | ((words[index] >> 16) & 0x8000)


@kernel
def narrow_to_bf16(words: NDArray[np.uint32], out: NDArray[np.uint16]) -> None:
    for index in range(len(words)):
        unsigned = np.int32(words[index] & 0x7FFFFFFF)
        size = min(unsigned, np.int32(_BF16_LARGEST))
        half = np.int32(size + 0x7FFF + ((size >> 16) & 1)) >> 16
        out[index] = (_BF16_NAN if unsigned > _INFINITY else half) | ((words[index] >> 16) & 0x8000)
