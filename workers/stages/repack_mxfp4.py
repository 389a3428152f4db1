"""Puts gpt-oss's experts into ggml's layout, which later stages read. Every code and scale stays as it is."""

import numpy as np

from cluster.errors import InputError
from cluster.outputs import Context, Output
from cluster.packs import Packer
from workers.stages.dequantize import FloatTensors
from workers.tensors import StoredTensor, piece_rows

_LARGEST_SCALE = 252  # Above it, a weight may overflow float32.


def in_ggml_layout(pairs: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """pairs: [rows, blocks, 16], neighbours in a byte. ggml's bytes have one from each half of a block."""
    first, second = pairs[..., :8], pairs[..., 8:]
    blocks = np.empty((*scales.shape, 17), np.uint8)
    blocks[..., 0] = scales
    blocks[..., 1::2], blocks[..., 2::2] = first & 15 | second << 4, first >> 4 | second & 240
    return blocks


class RepackMxfp4(Output):
    stage = "ingest"

    matrices: dict[str, dict[str, StoredTensor]]  # Each one's blocks and scales.

    def make(self, context: Context) -> FloatTensors:
        places, shapes, peaks = {}, {}, {}
        with Packer(context.blobs) as packer:
            for name, parts in self.matrices.items():
                pairs, scales = (
                    np.frombuffer(part.raw(context), np.uint8).reshape(part.shape)
                    for part in (parts["blocks"], parts["scales"])
                )
                if (largest := int(scales.max())) > _LARGEST_SCALE:
                    raise InputError(f"{name} has infinite or NaN values. Copy the model again.")
                shapes[name], peaks[name] = (len(scales), 32 * scales.shape[1]), 6 * 2.0 ** (largest - 127)
                pieces = np.split(in_ggml_layout(pairs, scales), np.cumsum(piece_rows(shapes[name]))[:-1])
                places[name] = [packer.add(piece.tobytes()) for piece in pieces]
            spans = packer.finish()
        tensors = {
            name: StoredTensor(type="MXFP4", shape=shapes[name], pieces=tuple(spans[at] for at in own))
            for name, own in places.items()
        }
        return FloatTensors(tensors=tensors, peaks=peaks)
