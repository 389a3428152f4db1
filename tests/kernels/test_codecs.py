"""Solvers choose between encodings by what a codec says they decode to."""

import gguf
import numpy as np
import pytest

from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.formats import FORMATS
from tests.support.noise import noise


@pytest.mark.parametrize("name", FORMATS)
def test_a_codec_decodes_exactly_as_the_gguf_package_does(name):
    weight = noise("weight", 45, 512) * np.logspace(-9, 7, 45, dtype=np.float32)[:, None]
    weight[0] = 0
    packed = encode(weight, FORMATS[name])
    expected = gguf.dequantize(packed, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(codec_for(FORMATS[name], 512).decode(packed), expected, strict=True)
