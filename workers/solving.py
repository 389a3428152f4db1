"""Chooses the codes for a slice of rows, on the task's device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cluster.parallel import map_in_order
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.formats import Format
from workers.tensors import row_sizes

if TYPE_CHECKING:
    import torch

    from quantfleet_kernels.drift import Regression
    from quantfleet_kernels.feedback import Factor
    from quantfleet_kernels.moments import GradientMoments
    from quantfleet_kernels.row_feedback import RowFactor

_LEAST_SAMPLE = 16  # Rows, about.
_WIDEST_STRIDE = 31  # Between sampled rows. Strides are odd, so as not to fall in step with heads.


@dataclass(frozen=True)
class Solver:
    device: "torch.device | None"
    threads: int
    factor: "Factor | None" = None
    regression: "Regression | None" = None
    across: "RowFactor | None" = None  # This is one matrix's own.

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

    def for_matrix(self, pieces: Sequence[np.ndarray], gradients: "GradientMoments") -> "Solver":
        from quantfleet_kernels.row_feedback import factorize_rows

        across = factorize_rows(gradients, np.concatenate([row_sizes(rows) for rows in pieces]))
        return replace(self, across=across)

    @property
    def needs_all_rows(self) -> bool:
        return self.across is not None or self.regression is not None

    def solve_matrix(
        self, rows: np.ndarray, fmt: Format, importance: np.ndarray | None, scale: float
    ) -> tuple[np.ndarray, list[bool]]:
        """Like `solve`, with what only a whole matrix allows, and an answer for each band of rows."""
        fed_back = []

        def solve_band(band: np.ndarray) -> np.ndarray:
            codes, is_fed_back = self.solve(band, fmt, importance, scale)
            fed_back.append(is_fed_back)
            return codes

        if not self.needs_all_rows:
            return solve_band(rows), fed_back
        import torch

        from quantfleet_kernels.decode import decode
        from quantfleet_kernels.drift import corrected
        from quantfleet_kernels.row_feedback import encode_in_bands

        def round_rows(targets: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
            codes = solve_band(targets.cpu().numpy())
            return codes, decode(fmt, codes, rows.shape[1], targets.device).mul_(scale)

        weight = torch.tensor(rows, device=self.device)
        weight = corrected(weight, self.regression) if self.regression else weight
        if self.across is None:
            return solve_band(weight.cpu().numpy()), fed_back
        return encode_in_bands(weight, self.across, round_rows), fed_back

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
