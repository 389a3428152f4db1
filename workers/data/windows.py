"""Tokens cut into windows of equal length, each of which the model sees on its own."""

import base64
from collections.abc import Sequence
from typing import Self

import numpy as np
from safetensors import numpy as safetensors

from cluster.documents import Value

_HELD_OUT_EVERY = 8
_PROBED, _PROBED_HELD_OUT = 6, 2  # A head has so few rows that more windows gain nothing.


class Windows(Value):
    width: int
    tokens: str  # Little-endian int32, in base64.
    by_text: tuple[int, ...] = ()  # How many came from each file.

    @classmethod
    def of(cls, tokens: np.ndarray) -> Self:
        return cls(width=tokens.shape[1], tokens=base64.b64encode(tokens.astype("<i4").tobytes()).decode())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls.of(np.concatenate([part.array() for part in parts]))

    def array(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.tokens), "<i4").reshape(-1, self.width)

    def shards(self, windows_each: int) -> list[bytes]:
        tokens = self.array()
        starts = range(0, len(tokens), windows_each)
        return [pack_array(tokens[start : start + windows_each]) for start in starts]


def pack_array(array: np.ndarray) -> bytes:
    return safetensors.save({"array": np.ascontiguousarray(array)})


def unpack_array(data: bytes) -> np.ndarray:
    return safetensors.load(data)["array"]


def scored_positions(width: int) -> slice:
    """The positions whose predictions are scored, as in llama-perplexity: the second half, less the last."""
    return slice(width // 2, width - 1)


def held_out_windows(count: int) -> range:
    """The calibration windows that no Hessian is made from."""
    period = min(_HELD_OUT_EVERY, max(count, 2))
    return range(period - 1, count, period)


def evenly(numbers: Sequence[int], count: int) -> list[int]:
    count = min(count, len(numbers))
    return [numbers[index * len(numbers) // count] for index in range(count)]


def trained_windows(count: int) -> list[int]:
    return [number for number in range(count) if number not in held_out_windows(count)]


def probed_windows(count: int) -> set[int]:
    """Those that gradients are taken in, for feedback across rows."""
    return {*evenly(trained_windows(count), _PROBED), *evenly(held_out_windows(count), _PROBED_HELD_OUT)}
