"""What stands around the Triton kernels: who imports them, and the decoder that judges them."""

import subprocess
import sys

import numpy as np
import pytest

from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS
from tests.kernels.cuda.reference import decode
from workers.kernel_check import QUANTIZED, synthetic

IMPORT_THE_REST = """
import importlib, pkgutil, sys
import quantfleet_kernels

for module in pkgutil.iter_modules(quantfleet_kernels.__path__, "quantfleet_kernels."):
    importlib.import_module(module.name)
print("quantfleet_kernels.feedback" in sys.modules, "triton" in sys.modules)
"""


def test_the_other_modules_do_not_import_triton():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_THE_REST], text=True) == "True False\n"


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name in FORMATS and FORMATS[name].grids])
def test_the_reference_decoder_agrees_with_ggufs(name):
    gguf = pytest.importorskip("gguf")
    weight = synthetic(16, 512, tokens=1).weight * np.logspace(-4, 4, 16, dtype="f4")[:, None]
    packed = encode(weight, FORMATS[name])
    expected = gguf.dequantize(packed, gguf.GGMLQuantizationType[name])
    np.testing.assert_allclose(decode(packed, FORMATS[name]), expected, rtol=1e-6)


def test_the_reference_decoder_does_not_hide_an_infinite_scale():
    packed = np.zeros((1, FORMATS["Q4_0"].block_bytes), np.uint8)
    packed[0, :2] = np.float16([np.inf]).view(np.uint8)
    assert np.isnan(decode(packed, FORMATS["Q4_0"])).all()
