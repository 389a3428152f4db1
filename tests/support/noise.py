"""Numbers that are the same under every processor and library version, for tests that record digests."""

import hashlib
import json
import math

import numpy as np


def noise(seed, *shape):
    """Bell-shaped float32 within (-1, 1). Each is a whole number over a power of two, so none is rounded."""
    draws = np.frombuffer(hashlib.shake_256(seed.encode()).digest(8 * math.prod(shape)), "<i2")
    return (draws.reshape(*shape, 4).sum(axis=-1) / 2**17).astype(np.float32)


def write_noise_weights(path, shapes):
    """A safetensors file of BF16 tensors, written by hand so that no library decides a byte of it."""
    header, data = {}, b""
    for name, shape in shapes.items():
        values = noise(name, *shape) / 4 + np.float32(len(shape) == 1)  # Norms are near one.
        halves = (values.view("<u4") >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(halves)]}
        data += halves
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
