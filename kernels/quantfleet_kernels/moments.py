"""What calibration learns about a matrix: its inputs' Hessian, and how its outputs' gradients go together."""

import torch
from torch import Tensor

from quantfleet_kernels.precision import tf32_products

_STRIP = 256  # Rows of the Hessian in one product.
_SKETCH_ROWS = 256
_LARGEST_NORM = 32.0  # Times a window's median norm. A larger token would drown the others in float32.
_ORDINARY_NORM = 2.0
_LARGEST_GRADIENT = _LARGEST_DRIFT = 4.0  # Times the median, likewise.
_FIRST_TOKEN_SHARE = 1 / 2  # Of its window's weight: later tokens attend to it, and inherit its error.


class InputMoments:
    """Sums over the tokens that reach one input, on one device.

    hessian: float32 [columns, columns], the sum of outer products. Only its lower triangle is valid.
    energy: float32 [columns], what its diagonal would be if no token were huge or counted extra.
    sketch: float32 [rows, columns], held-out tokens summed with random signs. Its Gram matrix estimates
    their Hessian without bias, at a cost that does not grow with their number.
    drift_products: float32 [drift, columns], the sum of each token's drift from the source times its inputs.
    drift_sketch: float32 [rows, columns + drift], a sketch of ordinary held-out tokens beside their drift.
    """

    def __init__(
        self, columns: int, device: torch.device, input_drift: int = 0, stream_drift: int = 0
    ) -> None:
        self.input_drift, drift = input_drift, input_drift + stream_drift  # Counts of columns.
        self.hessian = torch.zeros(columns, columns, dtype=torch.float32, device=device)
        self.energy = torch.zeros(columns, dtype=torch.float32, device=device)
        widths = [columns, columns + drift if drift else 0]
        self._sketches = torch.zeros(_SKETCH_ROWS, sum(widths), dtype=torch.float32, device=device)
        self.sketch, self.drift_sketch = self._sketches.split(widths, dim=1)
        self.drift_products = torch.zeros(drift, columns, dtype=torch.float32, device=device)
        self.tokens = self.held_out_tokens = 0
        self._signs = torch.Generator().manual_seed(0)  # On the CPU, so that devices agree.

    @torch.no_grad()
    def add(
        self, inputs: Tensor, drift: Tensor | None = None, *, held_out: bool, is_whole: bool = True
    ) -> None:
        """Take in one window, [tokens, columns] of any float dtype.

        An expert sees only part of one. That counts as whole if it has the window's first token.
        """
        columns = len(self.hessian)
        if inputs.ndim != 2 or inputs.shape[1] != columns:
            raise ValueError(f"inputs has shape {list(inputs.shape)}, but needs [tokens, {columns}].")
        if len(inputs) == 0:
            return
        inputs = inputs.to(self.hessian)
        norms = torch.linalg.vector_norm(inputs, dim=1)
        multipliers = _limiters(norms, _LARGEST_NORM)
        if is_whole:
            multipliers[0] *= max(1.0, len(inputs) * _FIRST_TOKEN_SHARE) ** 0.5
        tokens = inputs * multipliers[:, None]
        drift = None if drift is None else drift * multipliers[:, None]
        if held_out:
            parts = [tokens] if drift is None else [tokens, _ordinary(tokens, drift, is_whole)]
            self._add_to_sketch(torch.cat(parts, dim=1))
            return
        self.tokens += len(inputs)
        self.energy += _limiters(norms, _ORDINARY_NORM).square() @ inputs.square()
        with tf32_products():  # The Hessian of rounded tokens differs far less than damping makes it.
            for top in range(0, columns, _STRIP):
                stop = top + _STRIP
                self.hessian[top:stop, :stop].addmm_(tokens[:, top:stop].T, tokens[:, :stop])
            if drift is not None:
                self.drift_products.addmm_(drift.T, tokens)

    def _add_to_sketch(self, tokens: Tensor) -> None:
        for chunk in tokens.split(_SKETCH_ROWS):
            signs = torch.randint(2, (len(chunk), 1), generator=self._signs) * 2 - 1
            rows = (torch.arange(len(chunk)) + self.held_out_tokens) % _SKETCH_ROWS
            self._sketches[rows.to(chunk.device)] += chunk * signs.to(chunk)
            self.held_out_tokens += len(chunk)


class GradientMoments:
    """Sums of outer products of the gradients at a matrix's outputs, within each run of rows: a head, say.

    products, held_out: float32 [runs, width, width], over the two kinds of window.
    """

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.products, self.held_out = torch.zeros(2, rows // width, width, width, device=device)

    @torch.no_grad()
    def add(self, gradients: Tensor, *, held_out: bool) -> None:
        """Take in one window, [tokens, rows]."""
        limited = (
            gradients * _limiters(torch.linalg.vector_norm(gradients, dim=1), _LARGEST_GRADIENT)[:, None]
        )
        by_run = limited.unflatten(1, self.products.shape[:2]).transpose(0, 1)
        (self.held_out if held_out else self.products).baddbmm_(by_run.mT, by_run)


def _ordinary(tokens: Tensor, drift: Tensor, is_whole: bool) -> Tensor:
    """Return tokens beside their drift, with no say for the first and little for those that drift furthest.

    Attention sinks drift alike in every window, so they would favour a fit that only adds noise to the rest.
    """
    multipliers = _limiters(torch.linalg.vector_norm(drift, dim=1), _LARGEST_DRIFT)
    if is_whole:
        multipliers[0] = 0
    return torch.cat([tokens, drift], dim=1) * multipliers[:, None]


def _limiters(norms: Tensor, ratio: float) -> Tensor:
    """Return the multipliers that bring every norm within ratio times their median."""
    limit = norms.median() * ratio
    return torch.where((norms > limit) & (limit > 0), limit / norms, 1.0)
