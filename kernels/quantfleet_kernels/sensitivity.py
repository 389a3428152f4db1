"""What an error in a matrix costs in output KL, to second order, from gradients of a sampled loss."""

from collections.abc import Iterable

import torch
from torch import Tensor


def sample_labels(hidden: Tensor, head: Iterable[Tensor], seed: int) -> tuple[Tensor, Tensor]:
    """Draw each position's next token from the model. Return those, and each softmax's log total.

    hidden: [..., width]. head: runs of its rows, in order, so that the logits are never held.
    """
    random = torch.Generator().manual_seed(seed)  # On the CPU, so that devices agree.
    log_totals = hidden.new_full(hidden.shape[:-1], -torch.inf)
    labels, start = torch.zeros_like(log_totals, dtype=torch.long), 0
    for rows in head:
        logits = hidden @ rows.T
        own = logits.logsumexp(dim=-1)
        log_totals = torch.logaddexp(log_totals, own)
        within, between = torch.rand(2, *labels.shape, generator=random).to(hidden)
        drawn = (logits.softmax(dim=-1).cumsum(dim=-1)[..., :-1] < within[..., None]).sum(dim=-1)
        labels = torch.where(between < (own - log_totals).exp(), start + drawn, labels)
        start += len(rows)
    return labels, log_totals


def logit_gradient(hidden: Tensor, rows: Tensor, start: int, labels: Tensor, log_totals: Tensor) -> Tensor:
    """Return [..., len(rows)], for the head's rows from start on."""
    probabilities = (hidden @ rows.T - log_totals[..., None]).exp_()
    return probabilities.sub_(
        (labels[..., None] == torch.arange(start, start + len(rows), device=rows.device)).float()
    )


def loss_gradient(hidden: Tensor, head: Iterable[Tensor], labels: Tensor, log_totals: Tensor) -> Tensor:
    """Return the gradient at hidden of the labels' summed negative log-likelihood."""
    total, start = torch.zeros_like(hidden), 0
    for rows in head:
        total += logit_gradient(hidden, rows, start, labels, log_totals) @ rows
        start += len(rows)
    return total


def error_cost(gradients: Tensor, error: Tensor) -> float:
    """Return the KL that error [rows, columns] adds, summed over the windows' scored positions.

    gradients: [rows, windows, columns], each window's gradient of the matrix. Rows are rounded
    independently, so each row of each window is a sample, and a few windows are enough.
    """
    return float((gradients @ error[:, :, None]).double().square().sum()) / 2
