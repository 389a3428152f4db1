"""The codec of formats that round each weight alone onto a grid, under its group's scale."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels import ggml_layout
from quantfleet_kernels.blocks import decode_block_tensor, decode_blocks
from quantfleet_kernels.codec import FeedbackCodec
from quantfleet_kernels.nearest import solve
from quantfleet_kernels.search import normalize_importance, plan_search
from quantfleet_kernels.simd import LANES
from quantfleet_kernels.sweep import sweep

if TYPE_CHECKING:
    from torch import Tensor

_SLAB_WEIGHTS = 1 << 19  # Solved and packed at a time, so that the symbols stay in cache.


class ScalarCodec(FeedbackCodec):
    """Torch and Triton are imported on use: plain CPU work needs neither, and only CUDA hosts have Triton."""

    has_gpu_kernels = True
    rows_at_once = LANES

    def largest_value(self) -> float:
        return plan_search(self.fmt, self.tensor_scale).largest_value

    def encode(self, weight: NDArray[np.float32], importance: NDArray[np.float32]) -> NDArray[np.uint8]:
        (rows, columns), weighting = weight.shape, normalize_importance(importance, self.fmt)
        if self.gpu:
            import torch

            from quantfleet_kernels.cuda.nearest import solve as on_gpu

            codes = on_gpu(torch.tensor(weight, device=self.gpu), self.fmt, weighting, self.tensor_scale)
            return ggml_layout.pack(codes.cpu().numpy().view(np.uint16), self.fmt)[:rows]
        packed = np.empty((rows, self.fmt.row_bytes(columns)), np.uint8)
        slab_rows = max(1, _SLAB_WEIGHTS // (columns * LANES)) * LANES
        for top in range(0, rows, slab_rows):
            slab = weight[top : top + slab_rows]
            symbols = solve(slab, self.fmt, weighting, self.tensor_scale)
            packed[top : top + slab_rows] = ggml_layout.pack(symbols, self.fmt)[: len(slab)]
        return packed

    def round(
        self, values: "Tensor", carry: "Tensor", importance: "Tensor", order: "Tensor | None" = None
    ) -> tuple["Tensor", "Tensor"]:
        import torch

        if values.is_cuda:
            from quantfleet_kernels.cuda.sweep import sweep as sweep_on_gpu

            return sweep_on_gpu(values, carry, importance, self.fmt, self.tensor_scale)
        arrays = values.cpu().numpy(), carry.cpu().numpy(), importance.cpu().numpy()
        symbols, decoded = sweep(*arrays, self.fmt, self.tensor_scale)
        return torch.from_numpy(symbols.view(np.int16)), torch.from_numpy(decoded).to(values.device)

    def pack(self, codes: "Tensor", order: NDArray[np.int64]) -> NDArray[np.uint8]:
        return ggml_layout.pack_swept(codes.cpu().numpy().view(np.uint16), self.fmt, order)

    def decode(self, packed: NDArray[np.uint8]) -> NDArray[np.float32]:
        blocks = decode_blocks(packed.reshape(-1, self.fmt.block_bytes), self.fmt)
        return blocks.reshape(len(packed), packed.shape[1] // self.fmt.block_bytes * self.fmt.block_size)

    def decode_tensor(self, packed: "Tensor") -> "Tensor":
        blocks = decode_block_tensor(packed.reshape(-1, self.fmt.block_bytes), self.fmt)
        return blocks.reshape(len(packed), -1)
