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

_LEAST_SAMPLE = 16  # Rows, about.
_WIDEST_STRIDE = 31  # Between sampled rows. Strides are odd, so as not to fall in step with heads.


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
        search = partial(encode, fmt=fmt, importance=importance, tensor_scale=scale)
        if min(self.threads, len(rows)) <= 1:
            return search(rows)
        # Rows are independent, so the number of threads cannot change the bytes.
        shares = np.array_split(rows, min(self.threads, len(rows)))
        return np.concatenate(list(map_in_order(search, shares, len(shares))))

    def solve(
        self, rows: np.ndarray, fmt: Format, importance: np.ndarray | None, scale: float
    ) -> tuple[np.ndarray, bool]:
        """Return uint8 [rows, row bytes], and whether error feedback made them."""
        factor = self.factor
        if factor is None:
            return self._search(rows, fmt, importance, scale), False
        import torch

        from quantfleet_kernels.decode import decode
        from quantfleet_kernels.feedback import encode_with_feedback, held_out_errors

        weight = torch.tensor(rows, device=self.device)
        swept = encode_with_feedback(weight, fmt, factor, scale)
        if factor.sketch is None:
            return swept, True

        def compare(chosen: slice) -> tuple[np.ndarray, np.ndarray]:
            """The chosen rows' codes without feedback, and what feedback adds to each one's error."""
            searched = self._search(rows[chosen], fmt, importance, scale)
            decoded = (
                decode(fmt, codes, rows.shape[1], weight.device) for codes in (swept[chosen], searched)
            )
            ours, plain = (held_out_errors(weight[chosen], each.mul_(scale), factor) for each in decoded)
            return searched, ours - plain

        # Feedback nearly always wins. A sample is too noisy to overrule it, so it can only ask for a recount.
        if (stride := min(_WIDEST_STRIDE, len(rows) // _LEAST_SAMPLE) | 1) > 1:
            _, harm = compare(slice(None, None, stride))
            if harm.mean() <= harm.std() / len(harm) ** 0.5:
                return swept, True
        searched, harm = compare(slice(None))
        return (swept, True) if harm.sum() <= 0 else (searched, False)
