"""INT4 and FP8, taken apart as the exporter does and judged by torch's own float types."""

import numpy as np
import pytest
import torch

from quantfleet_kernels.activations import round_to_fp8, round_to_nvfp4
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.fields import split_rows
from quantfleet_kernels.formats import VLLM_FORMATS

INT4 = [fmt for fmt in VLLM_FORMATS.values() if fmt.grids]


def sample(seed=0):
    random = np.random.default_rng(seed)
    return (random.standard_t(6, (37, 256)) * np.logspace(-4, 1, 37)[:, None]).astype(np.float32)


def decode(packed, fmt):
    codes, scales, zero_points = split_rows(packed, fmt)
    if not fmt.grids:
        return torch.tensor(codes).view(torch.float8_e4m3fn).float().numpy() * scales
    values = np.stack([codes & 15, codes >> 4], axis=2).reshape(*scales.shape, -1).astype(np.float32)
    values -= 8 if zero_points is None else zero_points[:, :, None]
    return (values * scales[:, :, None]).reshape(len(packed), -1)


@pytest.mark.parametrize("fmt", VLLM_FORMATS.values(), ids=lambda fmt: fmt.name)
def test_the_codec_decodes_what_is_exported(fmt):
    packed = encode(sample(), fmt)
    np.testing.assert_array_equal(codec_for(fmt, 256).decode(packed), decode(packed, fmt))


@pytest.mark.parametrize("fmt", VLLM_FORMATS.values(), ids=lambda fmt: fmt.name)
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
