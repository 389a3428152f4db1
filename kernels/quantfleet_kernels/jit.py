"""The two ways this package compiles a function with numba."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numpy.typing import NDArray

# No fastmath: results must not depend on how the optimiser orders sums. Callers own every buffer, so
# reference counting is off.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that releases the GIL and is cached on disk."""
    # numba names cache files after the function, and watches only the file that defines it.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    return njit(cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels, where it is inlined so that vectors stay in registers."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous read-only view: numba compiles again for each layout and writability."""
    view = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"]).view()
    view.flags.writeable = False
    return view
