"""The codec of codebook formats. Errors are fed back from group to group, and not inside one."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantfleet_kernels import ggml_layout
from quantfleet_kernels.codebooks.book import LEAST_WEIGHT, book_of, group_weights
from quantfleet_kernels.codebooks.decode import decode_block_tensor, decode_blocks
from quantfleet_kernels.codebooks.solve import solve
from quantfleet_kernels.codec import FeedbackCodec
from quantfleet_kernels.simd import LANES

if TYPE_CHECKING:
    from torch import Tensor


def _between_groups(carry: "Tensor", importance: "Tensor", size: int) -> tuple["Tensor", "Tensor"]:
    """Return the carry and the weights for rounding `size` columns at once, from those for one at a time."""
    import torch

    by_group = carry.unflatten(0, (-1, size))
    corners = by_group.unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    identity = torch.eye(size, device=carry.device)
    inverses = torch.linalg.solve_triangular(corners, identity, upper=True, unitriangular=True)
    costs = (inverses.square() * importance.view(-1, 1, size)).sum(dim=2)
    weights = (costs / costs.amax(dim=1, keepdim=True)).clamp(min=LEAST_WEIGHT)
    return (inverses @ by_group).flatten(0, 1), weights.flatten()


class CodebookCodec(FeedbackCodec):
    """Torch and Triton are imported on use: plain CPU work needs neither, and only CUDA hosts have Triton."""

    has_gpu_kernels = True
    rows_at_once = LANES

    def largest_value(self) -> float:
        return book_of(self.fmt).largest_value

    def encode(self, weight: NDArray[np.float32], importance: NDArray[np.float32]) -> NDArray[np.uint8]:
        if not np.isfinite([weight.min(), weight.max()]).all():
            raise ValueError(f"weight holds NaN or infinity, which {self.fmt.name} cannot store.")
        weights = group_weights(importance, book_of(self.fmt).group_size)
        values = np.pad(weight, ((0, spare), (0, 0))) if (spare := -len(weight) % LANES) else weight
        if self.gpu:
            import torch

            from quantfleet_kernels.cuda.codebooks import solve as on_gpu

            codes, _ = on_gpu(
                torch.tensor(values, device=self.gpu), self.fmt, torch.tensor(weights, device=self.gpu)
            )
            symbols = codes.cpu().numpy().view(np.uint16)
        else:
            symbols, _ = solve(values, self.fmt, weights)
        return ggml_layout.pack(symbols, self.fmt)[: len(weight)]

    def round(
        self, values: "Tensor", carry: "Tensor", importance: "Tensor", order: "Tensor | None" = None
    ) -> tuple["Tensor", "Tensor"]:
        """It takes one block. A group's columns meet the grid in the file's order, whatever the sweep's."""
        import torch

        size, turns = book_of(self.fmt).group_size, torch.arange(len(carry), device=carry.device)
        ranks = (turns if order is None else order).view(-1, size).argsort(dim=1)
        turns = turns.view(-1, size).gather(1, ranks).flatten()
        carry, weights = _between_groups(carry, importance, size)
        values, weights, carry = (
            values.gather(1, turns.expand_as(values)),
            weights[turns],
            carry[turns][:, turns],
        )
        if values.is_cuda:
            from quantfleet_kernels.cuda.codebooks import solve as on_gpu

            codes, decoded = on_gpu(values, self.fmt, weights, carry)
        else:
            symbols, rounded = solve(
                values.cpu().numpy(), self.fmt, weights.cpu().numpy(), carry.cpu().numpy()
            )
            codes, decoded = (
                torch.from_numpy(symbols.view(np.int16)),
                torch.from_numpy(rounded).to(values.device),
            )
        return codes, decoded.gather(1, turns.argsort().expand_as(values))

    def pack(self, codes: "Tensor", order: NDArray[np.int64]) -> NDArray[np.uint8]:
        as_rounded = np.sort(order.reshape(-1, book_of(self.fmt).group_size)).ravel()
        return ggml_layout.pack_swept(codes.cpu().numpy().view(np.uint16), self.fmt, as_rounded)

    def decode(self, packed: NDArray[np.uint8]) -> NDArray[np.float32]:
        blocks = decode_blocks(packed.reshape(-1, self.fmt.block_bytes), self.fmt)
        return blocks.reshape(len(packed), packed.shape[1] // self.fmt.block_bytes * self.fmt.block_size)

    def decode_tensor(self, packed: "Tensor") -> "Tensor":
        blocks = decode_block_tensor(packed.reshape(-1, self.fmt.block_bytes), self.fmt)
        return blocks.reshape(len(packed), -1)
