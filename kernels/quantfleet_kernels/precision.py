"""How float32 matrices are multiplied: where a GPU may use TF32, and with which library on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def tf32_products() -> Iterator[None]:
    """CUDA rounds the factors to 11 bits and sums in float32. CPUs are not affected.

    Never for a whole task: rotary angles and factorizations are matrix products too, and need every bit.
    """
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@contextmanager
def fastest_cpu_products() -> Iterator[None]:
    """On AMD's chips MKL takes up to half as long again as oneDNN, which torch uses only if it may round.

    oneDNN rounds only with AMX, so without that the products stay whole float32.
    """
    has, products = torch.cpu.get_capabilities(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    if has.get("avx512_bf16") and not has.get("amx_tile"):
        products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before
