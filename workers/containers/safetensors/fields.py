"""Takes encoded rows apart into the tensors that vLLM loads."""

import numpy as np

from quantfleet_kernels.formats import Format
from workers.containers.base import Field


def _scales(scales: np.ndarray, dtype: str) -> np.ndarray:
    """The encoder chose numbers that every float type holds exactly. FP4's are bytes already."""
    if scales.dtype == np.uint8 or dtype == "F32":
        return scales
    return (scales.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else scales.astype("<f2")


def _packed_zero_points(points: np.ndarray) -> np.ndarray:
    """Each word holds eight rows of one group."""
    eights = np.pad(points, ((0, -len(points) % 8), (0, 0))).reshape(-1, 8, points.shape[1]).astype("<u4")
    return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype="<u4")[:, None], axis=1)


def take_apart(rows: np.ndarray, fmt: Format, dtype: str) -> dict[Field, np.ndarray]:
    """`dtype` is the model's. Rows are a multiple of TILE, unless they are the matrix's last."""
    from quantfleet_kernels.fields import split_rows  # It imports numba.

    codes, scales, zero_points = split_rows(rows, fmt)
    fields: dict[Field, np.ndarray] = {"codes": codes, "scales": _scales(scales, dtype)}
    return fields if zero_points is None else fields | {"zero points": _packed_zero_points(zero_points)}
