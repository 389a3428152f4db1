"""KL divergence: measured between two models' logits, or estimated from gradients of a sampled loss."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Divergence(NamedTuple):
    """Each is [positions] in float64."""

    kl: Tensor  # KL(reference ‖ candidate), in nats, over the whole vocabulary.
    reference_loss: Tensor  # Negative log-likelihood of the true token.
    candidate_loss: Tensor
    same_top: Tensor  # 1 where both rank the same token first.


def compare_logits(slices: Iterable[Tensor], targets: Tensor) -> Divergence:
    """Compare two models' logits, given a slice of the vocabulary at a time so that they are never held.

    slices: each [2, positions, tokens], reference then candidate, covering the vocabulary in order.
    targets: [positions], the true next tokens.
    """
    peak = torch.full((2, len(targets)), -torch.inf, dtype=torch.float64, device=targets.device)
    mass, true_logit = torch.zeros_like(peak), torch.zeros_like(peak)
    top = torch.zeros_like(peak, dtype=torch.long)
    gap = torch.zeros_like(peak[0])  # Reference minus candidate logit, summed under the reference's mass.
    start = 0
    for logits in slices:
        slice_peak, slice_top = logits.max(dim=-1)
        top = torch.where(slice_peak > peak, slice_top + start, top)
        new_peak = torch.maximum(peak, slice_peak.double())
        carried = (peak - new_peak).exp()
        weights = (logits - new_peak[..., None].to(logits.dtype)).exp_()
        mass = mass * carried + weights.sum(dim=-1, dtype=torch.float64)
        gap = gap * carried[0] + (weights[0] * (logits[0] - logits[1])).sum(dim=-1, dtype=torch.float64)
        inside = ((targets >= start) & (targets < start + logits.shape[-1])).nonzero()[:, 0]
        true_logit[:, inside] = logits[:, inside, targets[inside] - start].double()
        peak, start = new_peak, start + logits.shape[-1]
    log_total = peak + mass.log()
    loss = log_total - true_logit
    kl = gap / mass[0] - log_total[0] + log_total[1]
    return Divergence(kl.clamp(min=0), loss[0], loss[1], (top[0] == top[1]).double())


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
    """Return the gradient of the labels' negative log-likelihood at the logits of tokens from start on."""
    tokens = torch.arange(start, start + logits.shape[1], device=logits.device)
    return (logits - log_totals[:, None]).exp_().sub_((labels[:, None] == tokens).float())


def error_cost(gradients: Tensor, error: Tensor) -> float:
    """Return the KL that error [rows, columns] adds, to second order, over the windows' scored positions.

    gradients: [rows, windows, columns], each window's gradient of the matrix. Rows are rounded
    independently, so each row of each window is a sample, and a few windows are enough.
    """
    # A CPU takes four times as long with the factors the other way round.
    return float((error[:, None] @ gradients.mT).double().square().sum()) / 2
