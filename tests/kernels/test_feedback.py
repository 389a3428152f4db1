"""Error feedback, judged on fresh inputs through the gguf package's decoders."""

import gc
import weakref

import numpy as np
import pytest
import torch

from quantfleet_kernels.encode import encode
from quantfleet_kernels.feedback import Factor, InputMoments, encode_with_feedback, factorize, held_out_errors
from quantfleet_kernels.formats import FORMATS, TABLE_POINTS, tensor_scale
from tests.kernels.test_encode import decode, degenerate_rows, heavy_tailed, log_normal, squared_error

CPU = torch.device("cpu")
COLUMNS = 512
Q4_0 = FORMATS["Q4_0"]

feedback_formats = pytest.mark.parametrize(
    "fmt", [fmt for fmt in FORMATS.values() if fmt.takes_feedback], ids=lambda fmt: fmt.name
)


def correlated(seed, tokens=512, columns=COLUMNS):
    """Tokens near one subspace, whatever the seed, in columns of uneven size."""
    basis, random = np.random.default_rng(99).standard_normal((48, columns)), np.random.default_rng(seed)
    inputs = random.standard_normal((tokens, 48)) @ basis + 2 * random.standard_normal((tokens, columns))
    return torch.from_numpy((inputs * log_normal(columns, 0.5)).astype(np.float32))


def factor_of(windows, held_out=(), **options):
    moments = InputMoments(windows[0].shape[1], CPU)
    for window in windows:
        moments.add(window, held_out=False)
    for window in held_out:
        moments.add(window, held_out=True)
    return factorize(moments, **options)


@pytest.fixture(scope="module")
def factor():
    return factor_of([correlated(seed) for seed in range(4)], [correlated(4)])


def with_feedback(weight, fmt, factor):
    scale = tensor_scale(fmt, np.abs(weight).max())
    return decode(encode_with_feedback(torch.from_numpy(weight), fmt, factor, scale), fmt) * np.float32(scale)


def without_feedback(weight, fmt, inputs):
    scale = tensor_scale(fmt, np.abs(weight).max())
    return decode(encode(weight, fmt, inputs.square().mean(dim=0).numpy(), scale), fmt) * np.float32(scale)


def output_error(weight, decoded, inputs):
    return np.square((decoded - weight) @ inputs.numpy().T).sum()


def error_ratio(fmt, factor, inputs):
    weight = heavy_tailed(70, inputs.shape[1])
    ours = output_error(weight, with_feedback(weight, fmt, factor), inputs)
    return ours / output_error(weight, without_feedback(weight, fmt, inputs), inputs)


def test_feedback_is_for_every_type_under_eight_bits():
    assert {name for name, fmt in FORMATS.items() if not fmt.takes_feedback} == {"F32", "F16", "BF16", "Q8_0"}


@feedback_formats
def test_feedback_beats_importance_on_fresh_inputs(fmt, factor):
    assert error_ratio(fmt, factor, correlated(5)) < 0.5


@pytest.mark.parametrize(("name", "columns"), [("Q4_0", 96), ("IQ4_NL", 288), ("NVFP4", 576)])
def test_widths_that_are_not_whole_panels(name, columns):
    factor = factor_of([correlated(0, 2048, columns)])
    assert error_ratio(FORMATS[name], factor, correlated(1, 512, columns)) < 0.8


@feedback_formats
def test_a_diagonal_hessian_is_about_as_good_as_importance(fmt):
    sizes = torch.from_numpy(log_normal(COLUMNS, 0.5))
    signs = torch.ones(1, 1)
    while len(signs) < COLUMNS:  # Orthogonal columns, in tokens of equal length.
        signs = torch.kron(signs, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    inputs = signs * sizes
    moments = InputMoments(COLUMNS, CPU)
    moments.add(inputs.repeat(32, 1), held_out=False, is_whole=False)  # Enough tokens to need little ridge.
    assert 0.8 < error_ratio(fmt, factorize(moments), inputs) < 1.02


@pytest.mark.parametrize(("name", "points"), [("Q4_0", range(-8, 8)), ("IQ4_NL", TABLE_POINTS)])
def test_the_sweep_agrees_with_textbook_gptq_given_its_scales(name, points):
    inputs, weight, fmt = correlated(0, 1024, 576), heavy_tailed(16, 576), FORMATS[name]
    factor = factor_of([inputs])
    order = factor.order.numpy()
    packed = encode_with_feedback(torch.from_numpy(weight), fmt, factor)
    steps = packed.reshape(16, -1, fmt.block_bytes)[:, :, :2].copy().view(np.float16)[:, :, 0].astype(float)

    tokens = inputs.double().numpy()
    energy = np.square(tokens).sum(axis=0)
    hessian = tokens.T @ tokens + (len(tokens) / 2 - 1) * np.outer(tokens[0], tokens[0])
    ridge = 1.5 * (576 / 1024) ** 0.5
    hessian += np.diag(factor.shrinkage * energy + ridge * np.quantile(energy, 0.5, method="lower"))
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    values, ours = weight[:, order].astype(float), decode(packed, fmt)[:, order]
    for index, column in enumerate(order):
        distances = np.abs(values[:, [index]] - steps[:, [column // 32]] * np.array(points))
        error = values[:, index] - ours[:, index]
        assert (np.abs(error) < distances.min(axis=1) + 2e-5).all()
        values[:, index:] -= np.outer(error, upper[index, index:] / upper[index, index])


@pytest.mark.parametrize("columns", [48, 576, 1024])
def test_the_order_splits_no_run_and_starts_with_the_largest(columns):
    inputs = correlated(0, 64, columns)
    inputs[:, -3] = 300
    order = factor_of([inputs]).order
    assert order[0] == columns - 3 and sorted(order.tolist()) == list(range(columns))
    for run in (run for run in (16, 32, 64, 256) if columns % run == 0):
        assert (order.view(-1, run) // run).diff(dim=1).eq(0).all()


def test_shrinkage_grows_when_correlations_do_not_hold_up(factor):
    noise = torch.randn(2, 512, COLUMNS, generator=torch.Generator().manual_seed(0))
    assert factor_of([noise[0]], [noise[1]]).shrinkage >= 1 > factor.shrinkage > 0


def test_a_huge_first_token_is_served_without_drowning_the_others(factor):
    windows = [correlated(seed) for seed in range(5)]
    for window in windows:
        window[0] = 1e6
    tamed, fresh = factor_of(windows[:4], windows[4:]), correlated(5)
    assert error_ratio(Q4_0, tamed, fresh) < 1.2 * error_ratio(Q4_0, factor, fresh)
    assert error_ratio(Q4_0, tamed, windows[0][:1]) < 0.05


def test_a_windows_first_token_counts_for_more_than_the_others():
    window = correlated(0, 2048)
    window[0] = window[0].roll(1)  # Out of the subspace, so that no other token speaks for it.
    first, last = factor_of([window]), factor_of([window.flip(0)])
    assert error_ratio(Q4_0, first, window[:1]) < 0.3 * error_ratio(Q4_0, last, window[:1])


@feedback_formats
def test_one_repeated_token(fmt):
    window = correlated(0, 1).expand(64, -1)
    factor, weight = factor_of([window], [window]), heavy_tailed(32, COLUMNS)
    assert error_ratio(fmt, factor, window) < 0.2
    plain = squared_error(weight, without_feedback(weight, fmt, window))
    assert squared_error(weight, with_feedback(weight, fmt, factor)) < 1.5 * plain


@feedback_formats
def test_dead_columns_are_rounded_plainly(fmt):
    inputs, weight = correlated(0, 2048), heavy_tailed(32, COLUMNS)
    inputs[:, 200:] = 0
    decoded, plain = with_feedback(weight, fmt, factor_of([inputs])), without_feedback(weight, fmt, inputs)
    assert output_error(weight, decoded, inputs) < output_error(weight, plain, inputs)
    dead = np.s_[:, 256:]
    assert squared_error(weight[dead], decoded[dead]) < 1.05 * squared_error(weight[dead], plain[dead])


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf, 1e30])
def test_useless_inputs_give_no_factor(value):
    assert factor_of([torch.full((8, 64), value)]) is None


@pytest.mark.parametrize(("correlation", "shrinkage"), [(3.5, 1.6), (100.0, None), (np.nan, None)])
def test_an_indefinite_hessian_is_damped_more_and_then_given_up(correlation, shrinkage):
    moments = InputMoments(32, CPU)
    moments.add(torch.eye(32), held_out=False)
    moments.hessian[2, 1] = correlation
    factor = factorize(moments)
    assert (factor and factor.shrinkage) == shrinkage


@feedback_formats
def test_degenerate_weights_stay_finite(fmt, factor):
    weight = degenerate_rows()
    unscaled = decode(encode_with_feedback(torch.from_numpy(weight), fmt, factor), fmt)
    assert np.isfinite(unscaled).all() and not unscaled[:2].any()
    assert np.isfinite(with_feedback(weight, fmt, factor)).all()


@feedback_formats
def test_encoding_is_repeatable_and_leaves_its_arguments_alone(fmt, factor):
    weight = torch.from_numpy(heavy_tailed(32, COLUMNS))
    first = encode_with_feedback(weight, fmt, factor)
    np.testing.assert_array_equal(encode_with_feedback(weight.T.contiguous().T, fmt, factor), first)
    np.testing.assert_array_equal(weight, heavy_tailed(32, COLUMNS))
    assert encode_with_feedback(weight[:0], fmt, factor).shape == (0, first.shape[1])


def test_held_out_error_estimates_the_output_error_of_each_row(factor):
    weight = heavy_tailed(64, COLUMNS)
    decoded = with_feedback(weight, Q4_0, factor)
    pair = torch.from_numpy(weight), torch.from_numpy(decoded)
    whole = held_out_errors(*pair, factor)
    tokens = correlated(4)
    tokens[0] *= 256**0.5
    assert whole.sum() == pytest.approx(output_error(weight, decoded, tokens), rel=0.1)
    parts = [held_out_errors(pair[0][rows], pair[1][rows], factor) for rows in (slice(9), slice(9, None))]
    assert np.concatenate(parts) == pytest.approx(whole, rel=1e-5)
    assert not held_out_errors(*pair, factor_of([correlated(0)])).any()


def test_a_tied_embedding_stays_nearer_to_its_weights(factor):
    tied = factor_of([correlated(seed) for seed in range(4)], [correlated(4)], also_looked_up=True)
    weight = heavy_tailed(64, COLUMNS)
    near, far = with_feedback(weight, Q4_0, tied), with_feedback(weight, Q4_0, factor)
    assert squared_error(weight, near) < 0.95 * squared_error(weight, far)
    pair = torch.from_numpy(weight), torch.from_numpy(far)
    assert (held_out_errors(*pair, tied) > held_out_errors(*pair, factor)).all()


def test_moments_refuse_other_widths_and_a_second_factorization():
    moments = InputMoments(32, CPU)
    with pytest.raises(ValueError, match=r"needs \[tokens, 32\]"):
        moments.add(torch.eye(64), held_out=False)
    moments.add(torch.eye(32), held_out=False)
    assert factorize(moments) is not None
    with pytest.raises(ValueError, match="factorized already"):
        factorize(moments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.zeros(1, 256)}, r"float32 \[rows, 512\]"),
        ({"weight": torch.zeros(1, COLUMNS).double()}, "must be float32"),
        ({"weight": torch.full((1, COLUMNS), torch.nan)}, "NaN or infinity"),
        ({"fmt": FORMATS["Q8_0"]}, "takes no error feedback"),
        ({"tensor_scale": 2.0}, "tensor scale of 2"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, factor):
    with pytest.raises(ValueError, match=message):
        encode_with_feedback(
            **{"weight": torch.zeros(1, COLUMNS), "fmt": Q4_0, "factor": factor, **arguments}
        )


def test_a_hessian_and_its_factor_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        moments = InputMoments(COLUMNS, CPU)
        moments.add(correlated(0), held_out=False)
        hessian = weakref.ref(moments.hessian)
        factor = factorize(moments)
        encode_with_feedback(torch.from_numpy(heavy_tailed(16, COLUMNS)), Q4_0, factor)
        panel = weakref.ref(factor.panels[-1].incoming)
        del factor
        assert hessian() is None and panel() is None
    finally:
        gc.enable()


def test_a_row_that_feedback_would_swell_is_rounded_without_it(factor):
    weight, fmt, (first, second, *rest) = heavy_tailed(16, COLUMNS), FORMATS["MXFP4"], factor.panels
    weight[1:, factor.order[first.columns]] = 0  # So only the first row has errors to pass on.
    # They reach the next panel a hundredfold, as those on a massive input can.
    second = second._replace(incoming=100 * torch.eye(*second.incoming.shape))
    steep = Factor(factor.order, [first, second, *rest], factor.shrinkage, None, 0)
    swept, plain = (
        encode_with_feedback(torch.from_numpy(weight), fmt, steep),
        encode(weight, fmt, steep.importance()),
    )
    assert (swept == plain).all(axis=1).tolist() == [True] + [False] * 15
