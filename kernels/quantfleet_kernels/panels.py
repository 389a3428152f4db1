"""A Hessian in sweep order, factorized as panels of columns: a block LDL, from the last panel to the first.

GPTQ's U, the upper Cholesky factor of the inverse Hessian, is only ever formed inside a panel. That takes a
quarter of the arithmetic of inverting and factorizing again, and half the memory of a square matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor

PANEL_WIDTH = 256  # A multiple of every block size.
_RUNS = (16, 32, 64, 128, 256)  # Every group and block size.


class Panel(NamedTuple):
    """Up to PANEL_WIDTH consecutive columns of the sweep, from `start` on. All float32."""

    incoming: Tensor  # [start, width]: (weight - decoded) of earlier columns, times this, is added here.
    carry: Tensor  # [width, width]: U[i, j] / U[i, i], the part of column i's error that column j gives up.
    importance: Tensor  # [width]: 1 / U[j, j]^2, what column j's squared error costs after feedback.

    @property
    def columns(self) -> slice:
        start, width = self.incoming.shape
        return slice(start, start + width)


def sweep_order(energy: Tensor) -> Tensor:
    """Return columns by falling energy [columns], as far as that splits no group or block of any format."""
    order = torch.arange(len(energy), device=energy.device)
    inner = 1
    for outer in [*(run for run in _RUNS if len(energy) % run == 0), len(energy)]:
        runs = order.view(-1, outer // inner, inner)
        ranks = energy[runs].sum(dim=2).argsort(dim=1, descending=True, stable=True)
        order, inner = runs.take_along_dim(ranks[:, :, None], dim=1).flatten(), outer
    return order


def split_hessian(lower: Tensor, order: Tensor) -> list[Tensor]:
    """Return H[order][:, order] as [stop, width] for each panel, given the lower triangle of H."""
    strips = []
    for start in range(0, len(order), PANEL_WIDTH):
        rows, columns = order[: start + PANEL_WIDTH, None], order[None, start : start + PANEL_WIDTH]
        strips.append(lower[torch.maximum(rows, columns), torch.minimum(rows, columns)])
    return strips


def decompose(strips: list[Tensor], damping: Tensor) -> list[Panel] | None:
    """Factorize a split Hessian plus diag(damping). Return None unless that is positive definite."""
    remaining = [strip.clone() for strip in strips]
    panels = []
    while remaining:
        strip = remaining.pop()
        start, width = len(strip) - strip.shape[1], strip.shape[1]
        corner = strip[start:] + damping[start : start + width].diag()
        flipped, failure = torch.linalg.cholesky_ex(corner.flip(0, 1))
        if failure:
            return None
        identity = torch.eye(width, dtype=strip.dtype, device=strip.device)
        upper = torch.linalg.solve_triangular(flipped.flip(0, 1), identity, upper=True)
        root = strip[:start] @ upper.T
        for earlier in remaining:
            earlier.addmm_(root[: len(earlier)], root[len(earlier) - PANEL_WIDTH : len(earlier)].T, alpha=-1)
        pivots = upper.diagonal()
        incoming = torch.mm(root, upper, out=strip[:start])
        panels.append(Panel(incoming, (upper / pivots[:, None]).contiguous(), pivots**-2))
    is_finite = torch.stack([part.sum() for panel in panels for part in panel]).isfinite().all()
    return panels[::-1] if is_finite else None


def _after_feedback(panels: list[Panel], tokens: Tensor) -> Tensor:
    """Return [columns, n]: what each column's own rounding error is multiplied by, for each of the tokens."""
    residuals = tokens.T.clone(memory_format=torch.contiguous_format)
    for panel in reversed(panels):
        own = residuals[panel.columns]
        residuals[: panel.columns.start].addmm_(panel.incoming, own, alpha=-1)
        own.copy_(panel.carry @ own)
    return residuals


def noise_gain(panels: list[Panel], tokens: Tensor) -> float:
    """Return the squared output error on tokens [n, columns] in sweep order, if rounding were white noise."""
    return float(_after_feedback(panels, tokens).square().sum())


def solve(panels: list[Panel], rows: Tensor) -> Tensor:
    """Return rows [n, columns] in sweep order, times the inverse of the factorized Hessian."""
    solved = _after_feedback(panels, rows)
    for panel in panels:
        own = panel.carry.T @ (solved[panel.columns] / panel.importance[:, None])
        solved[panel.columns] = own.addmm_(panel.incoming.T, solved[: panel.columns.start], alpha=-1)
    return solved.T
