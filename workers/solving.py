"""Chooses the codes for a slice of rows, on the task's device."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cluster.parallel import map_in_order
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.formats import Format

if TYPE_CHECKING:
    import torch

    from quantfleet_kernels.feedback import Factor


@dataclass(frozen=True)
class Solver:
    device: "torch.device | None"
    threads: int
    factor: "Factor | None" = None

    @property
    def is_on_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def _search(
        self, rows: np.ndarray, fmt: Format, importance: np.ndarray | None, scale: float
    ) -> np.ndarray:
        if self.is_on_gpu and codec_for(fmt, rows.shape[1]).has_gpu_kernels:
            return encode(rows, fmt, importance, scale, gpu=str(self.device))
        # Rows are independent, so the number of threads cannot change the bytes.
        shares = np.array_split(rows, min(self.threads, len(rows)))
        search = partial(encode, fmt=fmt, importance=importance, tensor_scale=scale)
        return np.concatenate(list(map_in_order(search, shares, len(shares))))

    def solve(
        self, rows: np.ndarray, fmt: Format, importance: np.ndarray | None, scale: float
    ) -> tuple[np.ndarray, bool]:
        """Return uint8 [rows, row bytes], and whether error feedback made them."""
        searched = self._search(rows, fmt, importance, scale)
        if self.factor is None:
            return searched, False
        import torch

        from quantfleet_kernels.feedback import encode_with_feedback, held_out_error

        weight = torch.tensor(rows, device=self.device)
        swept = encode_with_feedback(weight, fmt, self.factor, scale)
        codec = codec_for(fmt, rows.shape[1])
        decoded = (torch.from_numpy(codec.decode(codes) * np.float32(scale)) for codes in (swept, searched))
        with_feedback, without = (held_out_error(weight, each.to(weight), self.factor) for each in decoded)
        return (swept, True) if with_feedback <= without else (searched, False)
