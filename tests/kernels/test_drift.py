"""Making up for drift in a matrix's inputs, judged on fresh tokens."""

import pytest
import torch

from quantfleet_kernels.drift import corrected, regress, stream_gain
from quantfleet_kernels.moments import InputMoments
from quantfleet_kernels.panels import decompose, solve, split_hessian
from tests.kernels.test_feedback import CPU, correlated
from tests.kernels.test_row_feedback import normal

COLUMNS, ROWS = 288, 40
WEIGHT = normal(0, ROWS, COLUMNS)


def regression_of(drift_of, held_out=(4,), input_drift=COLUMNS, stream_drift=0):
    moments = InputMoments(COLUMNS, CPU, input_drift, stream_drift)
    for seed in range(5):
        inputs = correlated(seed, columns=COLUMNS)
        moments.add(inputs, drift_of(inputs, seed), held_out=seed in held_out, is_whole=False)
    return regress(moments)


@pytest.mark.parametrize("columns", [40, 256, 600])
def test_panels_solve_as_a_dense_matrix_does(columns):
    inputs, rows = correlated(0, 2048, columns), normal(1, 7, columns)
    hessian = inputs.T @ inputs
    damping = 0.1 * hessian.diagonal()
    panels = decompose(split_hessian(hessian.tril(), torch.arange(columns)), damping)
    torch.testing.assert_close(solve(panels, rows) @ (hessian + damping.diag()), rows, atol=2e-3, rtol=0)


def test_most_of_a_drift_that_the_inputs_predict_is_made_up_for():
    mixing = normal(1, COLUMNS, COLUMNS) * 0.005
    weight = corrected(WEIGHT, regression_of(lambda inputs, _: inputs @ mixing))
    fresh = correlated(9, columns=COLUMNS)
    wanted = (fresh + fresh @ mixing) @ WEIGHT.T
    assert (fresh @ weight.T - wanted).square().sum() < 0.2 * (fresh @ WEIGHT.T - wanted).square().sum()


@pytest.mark.parametrize("of_inputs", [0, COLUMNS])
def test_the_streams_drift_is_taken_up_with_or_without_that_of_the_inputs(of_inputs):
    leak, mixing = normal(1, COLUMNS, ROWS) * 0.05, normal(2, COLUMNS, of_inputs) * 0.003
    regression = regression_of(
        lambda inputs, _: inputs @ torch.cat([mixing, leak], dim=1), input_drift=of_inputs, stream_drift=ROWS
    )
    fresh = correlated(9, columns=COLUMNS)
    lacking = fresh @ (leak + mixing @ WEIGHT[:, :of_inputs].T)
    left = lacking - fresh @ (corrected(WEIGHT, regression) - WEIGHT).T
    assert left.square().sum() < 0.2 * lacking.square().sum()


@pytest.mark.parametrize(("gain", "noise", "expected"), [(0.22, 0.05, 0.22), (1, 0.5, 1), (0.1, 1, None)])
def test_the_gain_into_the_stream_is_found_only_where_there_is_one(gain, noise, expected):
    at_block = normal(0, 512, 64)
    found = stream_gain(gain * at_block + noise * normal(1, 512, 64), at_block)
    assert found == (expected and pytest.approx(expected, rel=0.02))


def test_a_drift_that_is_only_noise_does_no_harm():
    regression = regression_of(lambda inputs, seed: normal(seed + 10, *inputs.shape))
    weight = corrected(WEIGHT, regression) if regression else WEIGHT
    harm = (correlated(9, columns=COLUMNS) @ (weight - WEIGHT).T).square().sum()
    assert harm < 0.002 * (normal(20, 512, COLUMNS) @ WEIGHT.T).square().sum()


def test_nothing_is_fitted_without_drift_or_without_held_out_tokens():
    assert regression_of(lambda inputs, _: 0 * inputs) is None
    assert regression_of(lambda inputs, _: 0.1 * inputs, held_out=()) is None


@pytest.mark.parametrize(("sink", "sink_drift"), [(0, 4), (100, 100)])
def test_an_attention_sink_does_not_choose_a_fit_that_harms_other_tokens(sink, sink_drift):
    moments = InputMoments(COLUMNS, CPU, stream_drift=ROWS)
    for seed in range(5):
        inputs, drift = normal(seed, 128, COLUMNS), normal(seed + 10, 128, ROWS)
        inputs[sink], drift[sink] = 0.2 * normal(20, COLUMNS), sink_drift * normal(21, ROWS)
        moments.add(inputs, drift, held_out=seed == 4)
    weight = corrected(WEIGHT, regression) if (regression := regress(moments)) else WEIGHT
    harm = (normal(9, 512, COLUMNS) @ (weight - WEIGHT).T).square().mean()
    assert harm < 0.05  # Of the drift that those tokens have already.
