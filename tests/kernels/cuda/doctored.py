"""The doctor's check of the kernels, for a process that runs Triton's interpreter."""

from contextlib import ExitStack
from importlib import import_module
from unittest import mock

import torch

from workers import kernel_check


def check_kernels(names, spoilt=None, how=None):
    """`spoilt` names a module of kernels, whose rounding is then "biased" or "raises"."""
    sweep = kernel_check._sweep

    def posing(*arguments):
        with mock.patch.object(torch.Tensor, "is_cuda", arguments[-1] is not None):
            return sweep(*arguments)

    def wrong_snap(values, grid):
        if how == "raises":
            raise RuntimeError("CUDA error: an illegal memory access")
        return snap(values + 0.4, grid)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernel_check, "_sweep", posing))
        if spoilt:
            module = import_module(f"quantfleet_kernels.cuda.{spoilt}")
            snap = module.snap
            stack.enter_context(mock.patch.object(module, "snap", wrong_snap))
        return list(kernel_check.compare_kernels(kernel_check.synthetic(16, 64, 256), "cpu", names))
