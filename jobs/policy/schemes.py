"""Safetensors variants as data: each is a container, and a rule for the types of its matrices."""

from dataclasses import dataclass
from typing import Literal

from jobs.policy.methods import RTN, STANDARD, Method
from workers.containers.base import Activations, Container
from workers.containers.safetensors.declarations import CompressedTensors, ModelOpt

DEFAULT_GROUP_SIZE = 128


@dataclass(frozen=True)
class Scheme:
    container: Container
    weights: Literal["INT4", "INT4_ASYM", "NVFP4", "FP8"]
    method: Method  # The default, which measured best.
    activations: Activations | None = None

    @property
    def has_groups(self) -> bool:
        return self.weights.startswith("INT4")

    def format_name(self, group_size: int) -> str:
        return f"{self.weights}_G{group_size}" if self.has_groups else self.weights


SCHEMES = {
    "W4A16": Scheme(CompressedTensors(), "INT4", STANDARD),
    "W4A16_ASYM": Scheme(CompressedTensors(), "INT4_ASYM", STANDARD),
    "NVFP4A16": Scheme(CompressedTensors(), "NVFP4", STANDARD),
    "NVFP4A4": Scheme(CompressedTensors(), "NVFP4", STANDARD, "nvfp4"),
    "FP8_DYNAMIC": Scheme(CompressedTensors(), "FP8", RTN, "fp8"),
    "W4A16_NVFP4": Scheme(ModelOpt(), "NVFP4", STANDARD),
}
