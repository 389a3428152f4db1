"""What an error in a matrix costs in output KL, to second order, from gradients of a sampled loss."""

from collections.abc import Iterable

import torch
from torch import Tensor


def sample_labels(slices: Iterable[Tensor], seed: int) -> tuple[Tensor, Tensor]:
    """Draw each position's next token from the model. Return those, and each softmax's log total.

    slices: logits [positions, tokens], covering the vocabulary in order, so that they are never held whole.
    """
    random = torch.Generator().manual_seed(seed)  # On the CPU, so that devices agree.
    log_totals, labels, start = torch.tensor(-torch.inf), torch.tensor(0), 0
    for logits in slices:
        own = logits.logsumexp(dim=-1)
        log_totals = torch.logaddexp(log_totals.to(own), own)
        within, between = torch.rand(2, len(logits), generator=random).to(logits)
        drawn = (logits.softmax(dim=-1).cumsum(dim=-1)[:, :-1] < within[:, None]).sum(dim=-1)
        labels = torch.where(between < (own - log_totals).exp(), start + drawn, labels.to(drawn))
        start += logits.shape[1]
    return labels, log_totals


def logit_gradient(logits: Tensor, start: int, labels: Tensor, log_totals: Tensor) -> Tensor:
    """Return the gradient of the labels' negative log-likelihood at a slice of logits, from token start on."""
    tokens = torch.arange(start, start + logits.shape[1], device=logits.device)
    return (logits - log_totals[:, None]).exp_().sub_((labels[:, None] == tokens).float())


def error_cost(gradients: Tensor, error: Tensor) -> float:
    """Return the KL that error [rows, columns] adds, summed over the windows' scored positions.

    gradients: [rows, windows, columns], each window's gradient of the matrix. Rows are rounded
    independently, so each row of each window is a sample, and a few windows are enough.
    """
    return float((gradients @ error[:, :, None]).double().square().sum()) / 2
