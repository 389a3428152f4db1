"""Cache keys hold KERNEL_REVISION, so an encoder that changes without it would be served its old bytes.

After raising it, or adding a type, record the digests: python -m tests.kernels.test_revision
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from quantfleet_kernels.encode import encode
from quantfleet_kernels.feedback import Factor, encode_with_feedback
from quantfleet_kernels.formats import ALL_FORMATS, KERNEL_REVISION, tensor_scale
from quantfleet_kernels.panels import PANEL_WIDTH, Panel, sweep_order
from tests.support.noise import noise

RECORD = Path(__file__).with_name("digests.json")
ROWS, COLUMNS = 70, 2 * PANEL_WIDTH
IMPORTANCE = np.floor(np.abs(noise("importance", COLUMNS)) * 32) ** 2  # Small whole numbers, some zero.


def weights():
    """Ordinary rows with outliers, then rows that are zero, constant, of one sign, tiny and huge."""
    weight = noise("weight", ROWS, COLUMNS) / 8
    weight[::3, ::37] *= 8
    weight[-5], weight[-4], weight[-3] = 0, 0.25, np.abs(weight[-3])
    weight[-2] *= 2.0**-18
    weight[-1] *= 2.0**36
    return weight


def factor():
    """Made by hand, since a factorization's last bits depend on the BLAS.

    Each column takes half the error of one earlier column. So the products between panels are exact, in
    whichever order they are summed.
    """
    panels = []
    for start in range(0, COLUMNS, PANEL_WIDTH):
        carry = torch.from_numpy(noise(f"carry {start}", PANEL_WIDTH, PANEL_WIDTH)).triu(1) / 8
        costs = torch.from_numpy(IMPORTANCE[start : start + PANEL_WIDTH] + 1)
        panels.append(Panel(torch.eye(start, PANEL_WIDTH) / 2, carry + torch.eye(PANEL_WIDTH), costs))
    return Factor(sweep_order(torch.from_numpy(IMPORTANCE)), panels, 0.4, None, 0.0)


def digests(fmt):
    weight = weights()
    scale = tensor_scale(fmt, np.abs(weight[:-1]).max())
    encoded = {"plain": encode(weight, fmt), "importance": encode(weight, fmt, IMPORTANCE, scale)}
    if fmt.takes_feedback:
        encoded["feedback"] = encode_with_feedback(torch.from_numpy(weight), fmt, factor(), scale)
    return {way: hashlib.sha256(rows.tobytes()).hexdigest()[:16] for way, rows in encoded.items()}


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_bytes_change_only_with_the_revision(name):
    recorded = json.loads(RECORD.read_text())
    assert recorded["revision"] == KERNEL_REVISION and name in recorded["digests"], __doc__
    assert digests(ALL_FORMATS[name]) == recorded["digests"][name], "Other bytes: raise KERNEL_REVISION."


if __name__ == "__main__":
    old, new = json.loads(RECORD.read_text()), {name: digests(fmt) for name, fmt in ALL_FORMATS.items()}
    changed = [name for name in new if old["digests"].get(name, new[name]) != new[name]]
    if changed and old["revision"] >= KERNEL_REVISION:
        raise SystemExit(f"{', '.join(changed)} changed. Raise KERNEL_REVISION first.")
    RECORD.write_text(json.dumps({"revision": KERNEL_REVISION, "digests": new}, indent=1) + "\n")
