"""Gentle scales, judged with the inputs rounded as llama.cpp rounds them."""

import numpy as np
import pytest

from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS
from quantfleet_kernels.smoothing import Consumer, search_scales
from tests.kernels.test_encode import decode

Q4_K, COLUMNS = FORMATS["Q4_K"], 512


def round_trip(rows, importance):
    return decode(encode(rows, Q4_K, importance), Q4_K)


def in_eight_bits(inputs):
    blocks = inputs.reshape(-1, 256)
    steps = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.round(blocks / steps) * steps).reshape(inputs.shape)


@pytest.mark.parametrize(("peak", "most"), [(1, 1.0), (60, 0.8)])
def test_they_tame_strong_inputs_and_harm_no_others(peak, most):
    random = np.random.default_rng(0)
    weight, inputs = random.standard_normal((2, 256, COLUMNS), np.float32)
    inputs[:, [3, 300]] *= peak
    weight[:, [3, 300]] /= peak**0.75
    importance = np.square(inputs).mean(axis=0)
    consumer = Consumer(weight, 1, importance, round_trip, input_block=256)

    def error(scales):
        outputs = in_eight_bits(inputs / scales) @ round_trip(weight * scales, importance / scales**2).T
        return np.square(outputs - inputs @ weight.T).sum()

    scales = search_scales([consumer], np.arange(COLUMNS), 16, gently=True)
    assert error(scales) <= 1.01 * most * error(np.ones(COLUMNS, np.float32))
