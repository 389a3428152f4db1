"""Feedback across rows, judged on fresh gradients."""

import numpy as np
import pytest
import torch

from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS
from quantfleet_kernels.moments import GradientMoments
from quantfleet_kernels.row_feedback import encode_in_bands, factorize_rows
from tests.kernels.test_encode import decode

CPU, Q4_0 = torch.device("cpu"), FORMATS["Q4_0"]


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradients(seed, rows, basis=99):
    """Near a subspace of three dimensions."""
    return normal(seed, 512, 3) @ normal(basis, 3, rows) + 0.2 * normal(seed + 50, 512, rows)


def factor_of(weight, run, trained, held_out):
    moments = GradientMoments(len(weight), run, CPU)
    moments.add(trained, held_out=False)
    moments.add(held_out, held_out=True)
    return factorize_rows(moments, weight.square().mean(dim=1).sqrt().numpy())


def round_rows(rows):
    packed = encode(rows.numpy(), Q4_0)
    return packed, torch.tensor(decode(packed, Q4_0))


@pytest.mark.parametrize(("rows", "run"), [(128, 64), (60, 20), (16, 16)])
def test_it_halves_the_error_that_fresh_gradients_see(rows, run):
    weight = normal(0, rows, 256)
    factor = factor_of(weight, run, gradients(1, rows), gradients(2, rows))
    ours = torch.tensor(decode(encode_in_bands(weight, factor, round_rows), Q4_0))
    errors = [(gradients(3, rows) @ (each - weight)).square().sum() for each in (ours, round_rows(weight)[1])]
    assert errors[0] < 0.5 * errors[1]


def test_each_band_is_the_least_squares_answer_to_those_before_it():
    weight, trained = normal(0, 8, 32), gradients(1, 8)
    trained = trained / trained.norm(dim=1, keepdim=True)
    factor = factor_of(weight, 8, trained, trained)
    ordered = trained[:, factor.order[0]].double().numpy()
    products = ordered.T @ ordered
    products += 0.3 * np.diag(products.diagonal() + products.diagonal().mean()) / 2
    for row in range(1, 8):
        expected = np.linalg.solve(products[row:, row:], products[row:, :row])[0]
        np.testing.assert_allclose(factor.carry[0, row, :row], expected, atol=1e-4)


@pytest.mark.parametrize(
    "pair",
    [
        (normal(1, 512, 64), normal(2, 512, 64)),
        (gradients(1, 64), gradients(2, 64, basis=7)),
        (gradients(1, 64), torch.zeros(512, 64)),
        (torch.zeros(512, 64), gradients(2, 64)),
        (gradients(1, 64) * torch.nan, gradients(2, 64)),
    ],
    ids=["unrelated rows", "held-out text disagrees", "none held out", "none trained", "not finite"],
)
def test_there_is_none_unless_held_out_gradients_gain(pair):
    assert factor_of(normal(0, 64, 32), 64, *pair) is None


def test_a_small_row_keeps_its_size():
    weight = normal(0, 64, 256)
    weight[5], weight[6] = weight[5] * 1e-3, 0
    factor = factor_of(weight, 64, gradients(1, 64), gradients(2, 64))
    ours = torch.tensor(decode(encode_in_bands(weight, factor, round_rows), Q4_0))
    assert 0.5 < ours[5].norm() / weight[5].norm() < 1.6 and not ours[6].any()
