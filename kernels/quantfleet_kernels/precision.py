"""Where a GPU may multiply float32 matrices in TF32."""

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
