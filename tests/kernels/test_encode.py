"""The encoders, judged by decoders that are not ours: the gguf package's and ggml's."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from benchmarks.ggml import Ggml
from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS, tensor_scale

LARGEST = float(np.finfo(np.float32).max)
NVFP4 = FORMATS["NVFP4"]

every_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=lambda fmt: fmt.name)
quantized_formats = pytest.mark.parametrize(
    "fmt", [fmt for fmt in FORMATS.values() if not fmt.is_float], ids=lambda fmt: fmt.name
)


@pytest.fixture(scope="module")
def ggml(llama_cpp):
    return Ggml(llama_cpp)


def heavy_tailed(rows=64, columns=1024, size=0.02):
    return (np.random.default_rng(0).standard_t(6, (rows, columns)) * size).astype(np.float32)


def log_normal(columns=1024, spread=1.0):
    return np.random.default_rng(1).lognormal(0, spread, columns).astype(np.float32)


def decode(packed, fmt):
    return dequantize(packed, GGMLQuantizationType[fmt.name])


def round_trip(weight, fmt, importance=None):
    scale = tensor_scale(fmt, np.abs(weight).max())
    return decode(encode(weight, fmt, importance, scale), fmt) * np.float32(scale)


def squared_error(weight, decoded, importance=None):
    return (np.square(decoded.astype(np.float64) - weight) * (1 if importance is None else importance)).sum()


def nvfp4_scale_bytes(packed):
    return packed.reshape(-1, NVFP4.block_bytes)[:, :4].ravel()


@every_format
def test_sizes_are_ggmls(fmt):
    assert (fmt.block_size, fmt.block_bytes) == GGML_QUANT_SIZES[GGMLQuantizationType[fmt.name]]


@every_format
def test_gguf_and_ggml_decode_alike_and_near_the_source(fmt, ggml):
    weight = heavy_tailed(size=1)
    packed = encode(weight, fmt, log_normal())
    np.testing.assert_array_equal(decode(packed, fmt), ggml.decode(packed, fmt))
    bits = 8 * fmt.block_bytes / fmt.block_size
    assert squared_error(weight, decode(packed, fmt)) < 8 * 4.0 ** -min(bits, 9) * np.square(weight).sum()


@quantized_formats
@pytest.mark.parametrize("size", [0.002, 0.02, 5])
@pytest.mark.parametrize("spread", [None, 1, 3], ids=["no importance", "mild", "dominant columns"])
def test_error_is_no_higher_than_ggmls(fmt, size, spread, ggml):
    weight = heavy_tailed(size=size)
    importance = None if spread is None else log_normal(spread=spread)
    ours = squared_error(weight, decode(encode(weight, fmt, importance), fmt), importance)
    assert ours <= squared_error(weight, decode(ggml.encode(weight, fmt, importance), fmt), importance)


@quantized_formats
def test_importance_helps_every_quantized_format(fmt):
    weight, importance = heavy_tailed(), log_normal(spread=2)
    informed = squared_error(weight, round_trip(weight, fmt, importance), importance)
    blind = squared_error(weight, round_trip(weight, fmt), importance)
    gain = 0.99 if fmt.name == "MXFP4" else 0.9  # Powers of two leave little to choose from.
    assert informed < gain * blind


@quantized_formats
@pytest.mark.parametrize("factor", [2.0**-110, 2.0**110])
def test_the_magnitude_of_importance_does_not_matter(fmt, factor):
    weight, importance = heavy_tailed(), log_normal()
    np.testing.assert_array_equal(encode(weight, fmt, importance * factor), encode(weight, fmt, importance))


@quantized_formats
def test_dead_columns_are_weighted_evenly(fmt):
    weight, importance = heavy_tailed(), log_normal()
    importance[256:512] = 0
    decoded = round_trip(weight, fmt, importance)
    np.testing.assert_array_equal(decoded[:, 256:512], round_trip(weight, fmt)[:, 256:512])
    assert np.isfinite(decoded).all()


@quantized_formats
def test_unimportant_columns_are_not_sacrificed(fmt):
    weight, importance = heavy_tailed(), np.zeros(1024, np.float32)
    importance[::16] = 1
    worst = np.abs(round_trip(weight, fmt, importance) - weight).reshape(-1, 256).max(axis=1)
    limit = (
        1
        if fmt.codebook
        else {"Q4_0": 0.4, "IQ4_NL": 0.4, "IQ4_XS": 0.4, "MXFP4": 0.6, "Q3_K": 0.6, "Q2_K": 0.9}.get(
            fmt.name, 0.3
        )
    )
    assert (worst < limit * np.abs(weight).reshape(-1, 256).max(axis=1)).all()
    if fmt.codebook:  # Its columns share a codeword, so the others do pay, but within bounds.
        even = squared_error(weight, round_trip(weight, fmt))
        assert squared_error(weight, round_trip(weight, fmt, importance)) < min(
            3.5 * even, 0.4 * (weight**2).sum()
        )


def degenerate_rows():
    noise = heavy_tailed(1, 512, size=1)[0].clip(-3, 3)
    signs, spike = np.sign(noise), np.arange(512) == 7
    rows = [np.zeros(512), -np.zeros(512), np.where(spike, LARGEST, 1e-45), signs * np.logspace(-45, 38, 512)]
    for size in (1e-45, 1e-38, 1e-20, 1e-8, 1.0, 65504.0, 1e9, 1e20, 1e38):
        rows += [size * pattern for pattern in (noise, signs, spike, np.abs(noise), signs**2, -(signs**2))]
    return np.array([*rows, signs * LARGEST, -(signs**2) * LARGEST], np.float32)


@every_format
@pytest.mark.parametrize(
    "importance", [None, np.zeros(512, np.float32), np.logspace(-45, 38, 512).astype(np.float32)[::-1]]
)
def test_degenerate_rows_stay_finite_and_do_not_grow(fmt, importance):
    weight = degenerate_rows()
    unscaled = decode(encode(weight, fmt, importance), fmt)
    scaled = np.concatenate([round_trip(row[None], fmt, importance) for row in weight])
    for decoded in (unscaled, scaled):
        error = np.abs(decoded.astype(np.float64) - weight).max(axis=1)
        # Seven sign bits can force the wrong sign on a weight.
        growth = 2.5 if fmt.codebook and fmt.codebook.sign_bits == 7 else 1
        assert (error <= growth * np.abs(weight).max(axis=1).astype(np.float64)).all()


@quantized_formats
@pytest.mark.parametrize("value", [0.0, 0.37, -0.37, 300.0])
def test_constants_come_back(fmt, value):
    weight = np.full((1, 256), value, np.float32)
    decoded = round_trip(weight, fmt)
    if fmt.codebook:  # Few codewords are constant.
        assert squared_error(weight, decoded) <= 0.15 * np.square(weight).sum()
    else:
        np.testing.assert_allclose(decoded, weight, rtol=0.2 if fmt.name == "MXFP4" else 2e-3)


@every_format
def test_a_rows_bytes_do_not_depend_on_its_neighbours(fmt):
    weight, importance = heavy_tailed(70, 16384), log_normal(16384)  # Several slabs, and spare lanes.
    weight[5] = 1e38
    whole = encode(weight, fmt, importance)
    for rows in (slice(0, 0), slice(69, 70), slice(3, 22), slice(None, None, -3)):
        np.testing.assert_array_equal(encode(weight[rows], fmt, importance), whole[rows])


@every_format
def test_arguments_are_left_alone(fmt):
    weight, importance = heavy_tailed(), log_normal()
    encode(weight, fmt, importance)[:] = 0
    np.testing.assert_array_equal(weight, heavy_tailed())
    np.testing.assert_array_equal(importance, log_normal())
    assert weight.flags.writeable


def test_nvfp4_scales_do_not_underflow_beside_a_huge_weight():
    weight = heavy_tailed(size=1e-6)
    weight[0, 0] = 1000
    scale = tensor_scale(NVFP4, 1000)
    packed = encode(weight, NVFP4, None, scale)
    scales = nvfp4_scale_bytes(packed)
    assert scales.min() >= 0x08 and scales.max() <= 0x7E  # Normal E4M3 numbers, as Marlin needs.
    assert decode(packed, NVFP4)[0, 0] * scale == pytest.approx(1000)


def test_nvfp4_without_a_tensor_scale_uses_every_valid_scale_byte():
    weight = heavy_tailed(512, 256, size=1) * np.logspace(-4, 4, 512, dtype=np.float32)[:, None]
    scales = nvfp4_scale_bytes(encode(weight, NVFP4))
    assert set(scales.tolist()) == set(range(0x01, 0x7F))


@pytest.mark.parametrize("amax", [0.0, 1e-45, 0.3, LARGEST])
def test_tensor_scales_are_positive_float32_numbers(amax):
    scale = tensor_scale(NVFP4, amax)
    assert 0 < scale < LARGEST and float(np.float32(scale)) == scale
    assert tensor_scale(FORMATS["Q4_K"], amax) == 1


@pytest.mark.parametrize(("name", "largest"), [("F16", 65504.0), ("BF16", 2.0**128 - 2.0**120)])
def test_floats_round_to_nearest_even_and_saturate(name, largest, ggml):
    ties = np.arange(0, 2**32, 2**12, dtype=np.uint32)  # Holds every halfway case of both types.
    weight = np.stack([ties - 1, ties, ties + 1]).view(np.float32)
    weight[np.isnan(weight)] = 0
    expected = ggml.encode(weight.clip(-largest, largest), FORMATS[name])
    np.testing.assert_array_equal(encode(weight, FORMATS[name]), expected)


@every_format
def test_nan_never_becomes_a_number(fmt):
    weight = np.full((1, 256), np.nan, np.float32)
    if fmt.is_float:
        assert np.isnan(decode(encode(weight, fmt), fmt)).all()
    else:
        with pytest.raises(ValueError, match="NaN or infinity"):
            encode(weight, fmt)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": np.zeros((1, 64))}, "float32 matrix"),
        ({"weight": np.zeros((1, 96), np.float32)}, "multiple of 64"),
        ({"importance": np.ones(32, np.float32)}, r"needs \[64\]"),
        ({"importance": np.full(64, np.nan, np.float32)}, "finite"),
        ({"importance": -np.ones(64, np.float32)}, "not negative"),
        ({"tensor_scale": 0.0}, "tensor scale of 0"),
        ({"fmt": FORMATS["Q8_0"], "tensor_scale": 2.0}, "tensor scale of 2"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        encode(**{"weight": np.zeros((1, 64), np.float32), "fmt": NVFP4, **arguments})
