"""What calibration learns about one input of a model: its Hessian, and a sketch of held-out tokens."""

import torch
from torch import Tensor

from quantfleet_kernels.precision import tf32_products

_STRIP = 256  # Rows of the Hessian in one product.
_SKETCH_ROWS = 256
_LARGEST_NORM = 32.0  # Times a window's median norm. A larger token would drown the others in float32.
_ORDINARY_NORM = 2.0
_FIRST_TOKEN_SHARE = 1 / 2  # Of its window's weight: later tokens attend to it, and inherit its error.


class InputMoments:
    """Sums over the tokens that reach one input, on one device.

    hessian: float32 [columns, columns], the sum of outer products. Only its lower triangle is valid.
    energy: float32 [columns], what its diagonal would be if no token were huge or counted extra.
    sketch: float32 [rows, columns], held-out tokens summed with random signs. Its Gram matrix estimates
    their Hessian without bias, at a cost that does not grow with their number.
    """

    def __init__(self, columns: int, device: torch.device) -> None:
        self.hessian = torch.zeros(columns, columns, dtype=torch.float32, device=device)
        self.energy = torch.zeros(columns, dtype=torch.float32, device=device)
        self.sketch = torch.zeros(_SKETCH_ROWS, columns, dtype=torch.float32, device=device)
        self.tokens = self.held_out_tokens = 0
        self._signs = torch.Generator().manual_seed(0)  # On the CPU, so that devices agree.

    @torch.no_grad()
    def add(self, inputs: Tensor, *, held_out: bool, is_whole: bool = True) -> None:
        """Take in one window, [tokens, columns] of any float dtype. An expert sees only part of one."""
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
        if held_out:
            self._add_to_sketch(tokens)
            return
        self.tokens += len(inputs)
        self.energy += _limiters(norms, _ORDINARY_NORM).square() @ inputs.square()
        with (
            tf32_products()
        ):  # It is then the Hessian of rounded tokens, which differs far less than damping.
            for top in range(0, columns, _STRIP):
                stop = top + _STRIP
                self.hessian[top:stop, :stop].addmm_(tokens[:, top:stop].T, tokens[:, :stop])

    def _add_to_sketch(self, tokens: Tensor) -> None:
        for chunk in tokens.split(_SKETCH_ROWS):
            signs = torch.randint(2, (len(chunk), 1), generator=self._signs) * 2 - 1
            rows = (torch.arange(len(chunk)) + self.held_out_tokens) % _SKETCH_ROWS
            self.sketch[rows.to(chunk.device)] += chunk * signs.to(chunk)
            self.held_out_tokens += len(chunk)


def _limiters(norms: Tensor, ratio: float) -> Tensor:
    """Return the multipliers that bring every norm within ratio times their median."""
    limit = norms.median() * ratio
    return torch.where((norms > limit) & (limit > 0), limit / norms, 1.0)
