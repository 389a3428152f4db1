"""Where the Triton kernels are run or compiled.

Triton reads TRITON_INTERPRET as it is imported, so each mode gets a process, and imports wait until called.
"""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from quantfleet_kernels import feedback, scalar
from quantfleet_kernels.codebooks import codec
from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS, UNSCALED


def require_triton():
    if importlib.util.find_spec("triton") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("triton is not installed")


def _patch_the_language_once_a_launch():
    """The interpreter does it again for every call of a device function, which is 40% of its time."""
    from triton.runtime import interpreter

    patched, launch, kind = set(), interpreter.InterpretedFunction.run, interpreter.InterpretedFunction

    def run(kernel, *arguments, **named):
        patched.clear()
        return launch(kernel, *arguments, **named)

    def call(function, *arguments, **named):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **named)

    kind.run, kind.__call__ = run, call


def _set_up(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    if environment["TRITON_INTERPRET"] == "1":
        _patch_the_language_once_a_launch()


@contextmanager
def triton_process(**environment):
    """Yield a function that calls its first argument on the others, in one process with that environment."""
    require_triton()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (environment,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def _no_cpu_codebooks():
    return mock.patch.object(codec, "solve", None)


def search(device, weight, *arguments):
    # The interpreter is numpy, and huge weights overflow to saturate. Falling back to the CPU must fail.
    with np.errstate(over="ignore"), mock.patch.object(scalar, "solve", None), _no_cpu_codebooks():
        return encode(weight, *arguments, gpu=device)


def sweep(device, sample, fmt, scale):
    weight, factor = torch.tensor(sample.weight, device=device), sample.factor(torch.device(device))
    # The interpreter's tensors pose as a GPU's. Either way, falling back to the CPU's sweep must fail.
    posing = nullcontext() if weight.is_cuda else mock.patch.object(torch.Tensor, "is_cuda", True)
    with posing, mock.patch.object(scalar, "sweep", None), _no_cpu_codebooks():
        return feedback.encode_with_feedback(weight, fmt, factor, scale)


def compile_launches(capability, fmt):
    """Return each kernel's (PTX, cubin), compiled for the very arguments that the launchers give it."""
    import triton
    from triton.backends.compiler import GPUTarget

    from quantfleet_kernels.cuda import codebooks
    from quantfleet_kernels.cuda.nearest import solve
    from quantfleet_kernels.cuda.sweep import sweep
    from quantfleet_kernels.search import normalize_importance

    driver = mock.Mock(["get_current_device", "get_current_stream", "get_current_target"])
    driver.get_current_device.return_value = capability  # Triton keeps one target for each device.
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        stages = run(kernel, *arguments, **options | {"warmup": True}).asm
        compiled[kernel.__name__] = stages["ptx"], stages["cubin"]

    weight, importance = torch.zeros(16, 256), torch.ones(256)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        if fmt.codebook:
            codebooks.solve(weight, fmt, importance)
            return compiled
        if fmt.row_scale:
            sweep(weight, torch.eye(256), importance, UNSCALED[fmt.row_scale.codes], 1.0)
            return compiled
        solve(weight, fmt, normalize_importance(importance.numpy(), fmt), 1.0)
        if fmt.takes_feedback:
            sweep(weight, torch.eye(256), importance, fmt, 1.0)
    return compiled


# Integers' other group sizes take no branch that these do not.
TESTED = [*(name for name, fmt in FORMATS.items() if fmt.grids), "INT4_G64", "INT4_ASYM_G128", "INT8_G32"]
ROW_SCALED = ["FP8", "INT8"]  # A GPU sweeps their codes. Their scales are searched on the CPU.
CODEBOOKS = [name for name, fmt in FORMATS.items() if fmt.codebook]
