"""What families with Mamba-2 layers share."""

import math
from typing import NamedTuple

from workers.containers.gguf.header import Metadata
from workers.containers.gguf.transforms import Chain, InRows, NegativeExp, Squeezed, Transform

# llama.cpp has no bias on the projections, and does not clamp the time step.
MAMBA2_FIXED = {"mamba_proj_bias": (False,), "time_step_limit": ((0, math.inf), [0, math.inf])}


class Mamba2(NamedTuple):
    heads: int
    head_size: int
    groups: int
    state_size: int
    kernel: int

    def settings(self) -> Metadata:
        return {
            "ssm.conv_kernel": self.kernel,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.groups,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.heads * self.head_size,
        }

    def transforms(self) -> dict[str, Transform]:
        return {
            "ssm_a": Chain(first=NegativeExp(), then=InRows(rows=self.heads)),
            "ssm_d": InRows(rows=self.heads),
            "ssm_conv1d.weight": Squeezed(axis=1),
            "ssm_norm": InRows(rows=self.groups),
        }
