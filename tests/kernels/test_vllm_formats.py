"""The types of safetensors, taken apart as the exporter does and judged by torch's own float types."""

import numpy as np
import pytest
import torch

from quantfleet_kernels.activations import round_to_fp8, round_to_fp8_cache, round_to_int8, round_to_nvfp4
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.feedback import encode_with_feedback
from quantfleet_kernels.fields import split_rows
from quantfleet_kernels.formats import FORMATS, TILE, VLLM_FORMATS, cache_scale
from tests.kernels.test_feedback import correlated, factor_of

INT4 = [fmt for fmt in VLLM_FORMATS.values() if fmt.code_bits == 4]
EIGHT_BITS = [fmt for fmt in VLLM_FORMATS.values() if fmt.code_bits == 8]
BLOCK = VLLM_FORMATS["FP8_BLOCK"]
EXACT = [fmt for fmt in VLLM_FORMATS.values() if fmt != BLOCK]


def sample(seed=0):
    random = np.random.default_rng(seed)
    return (random.standard_t(6, (37, 256)) * np.logspace(-4, 1, 37)[:, None]).astype(np.float32)


def decode(packed, fmt):
    codes, scales, zero_points = split_rows(packed, fmt)
    if fmt == BLOCK:
        scales = np.kron(scales, np.ones((TILE, TILE), np.float32))[: len(codes)]
    if fmt.row_scale:
        return (
            torch.tensor(codes).view(torch.float8_e4m3fn if fmt.is_fp8 else torch.int8).float().numpy()
            * scales
        )
    if fmt.code_bits == 8:
        return (codes - np.float32(128)) * scales.repeat(fmt.block_size, axis=1)
    values = np.stack([codes & 15, codes >> 4], axis=2).reshape(*scales.shape, -1).astype(np.float32)
    values -= 8 if zero_points is None else zero_points[:, :, None]
    return (values * scales[:, :, None]).reshape(len(packed), -1)


@pytest.mark.parametrize("fmt", EXACT, ids=lambda fmt: fmt.name)
def test_the_codec_decodes_what_is_exported(fmt):
    packed = encode(sample(), fmt)
    np.testing.assert_array_equal(codec_for(fmt, 256).decode(packed), decode(packed, fmt))


def test_tiles_share_a_power_of_two_and_round_only_what_is_tiny_beside_their_largest():
    weight = np.vstack([sample(seed) * 10.0**-seed for seed in range(4)])
    packed = encode(weight, BLOCK)
    scales, by_row = split_rows(packed, BLOCK).scales, codec_for(BLOCK, 256).decode(packed)
    assert scales.shape == (2, 2) and (np.frexp(scales)[0] == 0.5).all()
    peaks = np.maximum.reduceat(np.abs(weight).max(axis=1), [0, TILE]).repeat(TILE)[: len(weight), None]
    is_large = np.abs(weight) > peaks / 7168
    np.testing.assert_array_equal(decode(packed, BLOCK)[is_large], by_row[is_large])
    assert (np.abs(decode(packed, BLOCK) - weight) <= np.maximum(np.abs(weight), peaks / 7168) / 16).all()


def test_mxfp4_is_taken_apart_into_torchs_own_scales():
    fmt = FORMATS["MXFP4"]
    codes, scales, _ = split_rows(packed := encode(sample(), fmt), fmt)
    nibbles = np.stack([codes & 15, codes >> 4], axis=2).reshape(37, -1)
    values = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles & 8, -1, 1)
    steps = torch.tensor(scales).view(torch.float8_e8m0fnu).float().numpy().repeat(32, axis=1)
    np.testing.assert_array_equal(values * steps, codec_for(fmt, 256).decode(packed))


@pytest.mark.parametrize("fmt", EIGHT_BITS, ids=lambda fmt: fmt.name)
def test_eight_bit_types_gain_from_error_feedback(fmt):
    weight, unseen = sample()[20:], correlated(1, 512, 256).numpy()
    swept = encode_with_feedback(torch.tensor(weight), fmt, factor_of([correlated(0, 2048, 256)]))
    ours, plain = (
        np.square((decode(each, fmt) - weight) @ unseen.T).sum() for each in (swept, encode(weight, fmt))
    )
    assert ours < 0.8 * plain


@pytest.mark.parametrize("name", ["FP8", "INT8", "INT8_G64"])
def test_eight_bit_scales_beat_those_of_the_largest_weight(name):
    fmt, weight = VLLM_FORMATS[name], torch.tensor(sample()[10:])
    groups = weight.view(-1, fmt.block_size if fmt.grids else 256)
    plain = (round_to_fp8 if fmt.is_fp8 else round_to_int8)(groups).view_as(weight).numpy()
    errors = [
        np.square(each - weight.numpy()).sum(axis=1)
        for each in (decode(encode(weight.numpy(), fmt), fmt), plain)
    ]
    assert np.mean(errors[0] / errors[1]) < (1 if name == "INT8" else 0.98)


@pytest.mark.parametrize("fmt", EXACT, ids=lambda fmt: fmt.name)
def test_any_finite_row_stays_finite_with_scales_that_both_half_types_hold(fmt):
    weight = sample()
    weight[:6] = np.float32([0, 3e38, -3e38, 1e-44, 1, -1])[:, None]
    weight[6, 5] = 3e38
    packed = encode(weight, fmt)
    scales = torch.tensor(split_rows(packed, fmt).scales)
    assert (
        scales.all()
        and torch.equal(scales.half().float(), scales)
        and torch.equal(scales.bfloat16().float(), scales)
    )
    decoded = decode(packed, fmt)
    assert np.isfinite(decoded).all() and not decoded[0].any()
    np.testing.assert_allclose(decoded[4:6], weight[4:6], rtol=0.01)


@pytest.mark.parametrize("fmt", INT4, ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("seed", range(3))
def test_int4_beats_rounding_between_each_groups_extremes(fmt, seed):
    groups = (weight := sample(seed)).reshape(37, -1, fmt.block_size)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    step = (high - low) / 15 if fmt.grids.has_zero_points else np.maximum(high, -low) / 7.5
    zero = np.round(-low / step) if fmt.grids.has_zero_points else 8
    plain = ((np.round(groups / step + zero).clip(0, 15) - zero) * step).reshape(weight.shape)
    errors = [np.square(each - weight).sum(axis=1) for each in (decode(encode(weight, fmt), fmt), plain)]
    assert np.mean(errors[0] / errors[1]) < (0.96 if fmt.grids.has_zero_points else 0.92)


def test_fp8_rounds_as_torch_does():
    fmt, weight = VLLM_FORMATS["FP8"], sample()
    packed = encode(weight, fmt)
    scales = split_rows(packed, fmt).scales
    expected = torch.tensor(weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy() * scales
    np.testing.assert_array_equal(decode(packed, fmt), expected)
    tokens = torch.tensor(weight)
    steps = tokens.abs().amax(dim=1, keepdim=True) / 448
    assert torch.equal(round_to_fp8(tokens), (tokens / steps).to(torch.float8_e4m3fn).float() * steps)


def test_nvfp4_inputs_land_on_the_grid_and_saturate():
    inputs = torch.tensor([[6.0, 2.4, -0.8, 0.2] * 4, [0.0] * 16, [1e6] * 16])
    assert round_to_nvfp4(inputs, 1.0)[:, :4].tolist() == [[6, 2, -1, 0], [0] * 4, [6 * 448] * 4]


@pytest.mark.parametrize("peak", [0, 1e-9, 0.3, 224, 5000])
def test_a_cache_holds_twice_its_calibrated_peak_and_saturates_beyond(peak):
    scale = cache_scale(peak)
    assert torch.tensor(scale).half().item() == torch.tensor(scale).bfloat16().item() == scale
    held = round_to_fp8_cache(torch.tensor([2.0 * peak, -1e9]), scale).tolist()
    assert held == [pytest.approx(2 * peak, rel=1 / 16, abs=1e-7), -448 * scale]
