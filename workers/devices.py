"""Chooses where a task computes, from what Ray assigned and never from what happens to be visible."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cluster import settings
from cluster.errors import InputError, OutOfMemory
from cluster.outputs import Context
from quantfleet_kernels.precision import fastest_cpu_products

# Not cuDNN's, which plans again for each length of the keys, and so for each token that is sampled.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def assigned_devices(context: Context) -> Iterator[list[torch.device]]:
    on_gpu = bool(context.gpus) and not settings.flag("QUANTFLEET_TEST_GPUS_ON_CPU")
    if on_gpu and not torch.cuda.is_available():
        raise InputError(
            "Ray assigned a GPU, but torch on that node cannot use CUDA. "
            "Install a CUDA build of torch there, or set QUANTFLEET_DEVICE=cpu."
        )
    # The rounding of a CPU matrix product depends on the number of threads.
    torch.set_num_threads(context.threads if on_gpu else 1)
    try:
        # Triton launches on the current device, and any use of another would open a context there.
        with (
            torch.no_grad(),
            fastest_cpu_products(),
            sdpa_kernel(_ATTENTION_KERNELS),
            torch.cuda.device(context.gpus[0]) if on_gpu else nullcontext(),
        ):
            yield [torch.device("cuda", index) for index in context.gpus] if on_gpu else [torch.device("cpu")]
    except RuntimeError as error:
        # Making a context, starting cuBLAS and loading a kernel each have their own way to say it.
        if on_gpu and re.search("out of memory|ALLOC_FAILED", str(error)):
            raise OutOfMemory("A GPU ran out of memory. Check that QUANTFLEET_GPU_MEMORY is right.") from None
        raise
