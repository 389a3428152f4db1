"""What a fresh process pays to use the kernels: imports and compile time."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import quantfleet_kernels

ENCODE_AND_COUNT = """
import sys
import numpy as np
from quantfleet_kernels import floats, ggml_layout, nearest
from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS

writable = np.ones((16, 256), np.float32)
read_only = np.frombuffer(writable.tobytes(), np.float32).reshape(16, 256)
for fmt in FORMATS.values():
    for weight in (writable, read_only, writable[::2], np.asfortranarray(writable)):
        encode(weight, fmt, weight[0])
        encode(weight, fmt, tensor_scale=1)
kernels = (nearest.solve_tiles, ggml_layout.pack_tiles, floats.narrow_to_f16, floats.narrow_to_bf16)
print([(kernel.stats.cache_hits.total(), kernel.stats.cache_misses.total()) for kernel in kernels])
print("torch" in sys.modules)
"""

NARROW_AND_COUNT = """
import numpy as np
from quantfleet_kernels import encode, floats, formats

encode.encode(np.ones((1, 1), np.float32), formats.FORMATS["BF16"])
print(floats.narrow_to_bf16.stats.cache_misses.total())
"""


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True).splitlines()


def test_a_second_process_loads_each_kernel_once_from_disk_and_needs_no_torch():
    run_python(ENCODE_AND_COUNT)
    assert run_python(ENCODE_AND_COUNT) == [str([(1, 0)] * 4), "False"]


def test_editing_another_file_of_the_package_invalidates_the_cache(tmp_path):
    package = tmp_path / "quantfleet_kernels"
    shutil.copytree(Path(quantfleet_kernels.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    assert [run_python(NARROW_AND_COUNT, PYTHONPATH=str(tmp_path)) for _ in range(2)] == [["1"], ["0"]]
    with (package / "grids.py").open("a") as helpers:
        helpers.write("# An edit.\n")
    assert run_python(NARROW_AND_COUNT, PYTHONPATH=str(tmp_path)) == ["1"]


def test_formats_import_neither_numba_nor_torch():
    code = "import sys, quantfleet_kernels.formats; print({'numba', 'torch'} & set(sys.modules))"
    assert run_python(code) == ["set()"]
