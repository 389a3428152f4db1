"""What is particular to IQ1, IQ2 and IQ3. The other kernel tests take them as they take every type."""

import itertools

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, dequantize

from benchmarks.ggml import Ggml
from quantfleet_kernels.codebooks.book import book_of, grid_of, group_weights
from quantfleet_kernels.codebooks.solve import solve
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.feedback import encode_with_feedback
from quantfleet_kernels.formats import FORMATS
from tests.kernels.test_encode import decode, degenerate_rows, heavy_tailed, log_normal
from tests.kernels.test_feedback import COLUMNS, correlated, factor_of

every_codebook = pytest.mark.parametrize(
    "fmt", [fmt for fmt in FORMATS.values() if fmt.codebook], ids=lambda fmt: fmt.name
)


@pytest.fixture(scope="module")
def factor():
    return factor_of([correlated(0, 2048)])


@every_codebook
@pytest.mark.parametrize("seed", range(3))
def test_ggml_and_gguf_decode_as_we_do_whatever_was_encoded(fmt, seed, factor, llama_cpp):
    random = np.random.default_rng(seed)
    ordinary = random.standard_t(2, (9, COLUMNS)) * 10 ** random.uniform(-9, 6, (9, 1))
    ordinary *= random.random((9, COLUMNS)) < random.random((9, 1))
    weight = np.concatenate([ordinary.astype(np.float32), degenerate_rows()])
    importance = random.lognormal(0, 3 * seed, COLUMNS) * (random.random(COLUMNS) < 0.9)
    plain = encode(weight, fmt, importance.astype(np.float32))
    for packed in (plain, encode_with_feedback(torch.from_numpy(weight), fmt, factor)):
        ours = codec_for(fmt, COLUMNS).decode(packed)
        assert np.isfinite(ours).all()
        np.testing.assert_array_equal(ours, dequantize(packed, GGMLQuantizationType[fmt.name]))
        np.testing.assert_array_equal(ours, Ggml(llama_cpp).decode(packed, fmt))


@every_codebook
def test_no_codeword_is_nearer_at_the_stored_step(fmt, monkeypatch):
    book, weight, importance = book_of(fmt), heavy_tailed(16, 256), log_normal(256)
    monkeypatch.setattr("quantfleet_kernels.codebooks.solve.book_of", lambda _: book._replace(restored=0.0))
    weights, at = group_weights(importance, book.group_size), book.places
    symbols = solve(weight, fmt, weights)[0][0, 0].T
    units = symbols[:, [at.scale_unit]].copy().view(np.float16).astype(float)
    steps = np.repeat(units * (2.0 * symbols[:, at.scales : at.offsets] + 1), book.group_size, axis=1)
    decoded = decode(encode(weight, fmt, importance), fmt)

    shifts = [0] if book.sign_bits else [1 / 8, -1 / 8]
    signs = np.sign(decoded) if book.sign_bits else 1
    for row, start in itertools.product(range(3), range(0, 256, book.sign_span)):
        span = np.s_[row, start : start + book.sign_span]
        targets, own = (
            (each[span]).reshape(-1, 1, book.width) for each in (weight * signs, weights + 0 * weight)
        )
        codewords = (steps[row, start] * (grid_of(fmt) * book.multiplier + shift) for shift in shifts)
        least = min((own * (targets - each) ** 2).sum(axis=2).min(axis=1).sum() for each in codewords)
        assert (own.ravel() * (weight - decoded)[span] ** 2).sum() == pytest.approx(least, rel=2e-3)


@every_codebook
def test_part_of_what_least_squares_would_shrink_is_restored(fmt):
    weight = heavy_tailed()
    decoded = decode(encode(weight, fmt), fmt)
    gain = (decoded * weight).sum() / (weight * weight).sum()
    of_least_squares = gain * (decoded * weight).sum() / (decoded * decoded).sum()
    assert 0.2 < (gain - of_least_squares) / (1 - of_least_squares) < 0.8


@every_codebook
def test_the_sweep_feeds_back_the_error_of_the_bytes_that_it_writes(fmt, factor):
    codec, panel, order = codec_for(fmt, 256), factor.panels[0], factor.order[:256] % 256
    codes, decoded = codec.round(
        torch.from_numpy(heavy_tailed(16, 256)), panel.carry, panel.importance, order
    )
    np.testing.assert_array_equal(decode(codec.pack(codes, order.numpy()), fmt)[:, order], decoded)
