"""Safetensors variants as data: each is a container, a type for its matrices, and the GPUs that serve it."""

from dataclasses import dataclass, field

from jobs.policy.methods import RTN, STANDARD, Method
from workers.containers.base import Activations, Container, TensorType
from workers.containers.safetensors.declarations import CompressedTensors, ModelOpt

DEFAULT_GROUP_SIZE = 128
GPUS = ("Turing", "Ampere", "Ada", "Hopper", "Blackwell")  # NVIDIA's generations, as vLLM 0.35 sees them.


@dataclass(frozen=True)
class Scheme:
    name: str
    weights: str  # A format. One that ends in _G takes the group size.
    activations: Activations | None = None
    method: Method = STANDARD  # The default where no calibration text is given.
    container: Container = field(default=CompressedTensors())
    gpus: tuple[str, ...] = GPUS
    caveat: str | None = None

    @property
    def has_groups(self) -> bool:
        return self.weights.endswith("_G")

    def format_name(self, group_size: int) -> str:
        return f"{self.weights}{group_size}" if self.has_groups else self.weights


def _weight_only_before(generation: str) -> str:
    return f"runs with 16-bit activations before {generation}"


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("W4A16", "INT4_G"),
        Scheme("W4A16_ASYM", "INT4_ASYM_G"),
        Scheme("W8A16", "INT8_G"),
        Scheme("W8A8", "INT8", "int8", gpus=GPUS[:-1]),
        Scheme("FP8_DYNAMIC", "FP8", "fp8", RTN, caveat=_weight_only_before("Ada")),
        Scheme("FP8_BLOCK", "FP8_BLOCK", "fp8 groups", RTN, caveat=_weight_only_before("Hopper")),
        Scheme("NVFP4A16", "NVFP4"),
        Scheme("NVFP4A4", "NVFP4", "nvfp4", caveat=_weight_only_before("Blackwell")),
        Scheme(
            "MXFP4A16", "MXFP4", gpus=GPUS[1:], caveat="may get 4-bit activations on Blackwell, unmeasured"
        ),
        Scheme("W4A16_NVFP4", "NVFP4", container=ModelOpt()),
    )
}
# What a rule that names only a type of weights stands for, unless the variant's own scheme has that type.
BY_WEIGHTS = {
    "INT4": "W4A16",
    "INT8": "W8A16",
    "FP8": "FP8_DYNAMIC",
    "NVFP4": "NVFP4A16",
    "MXFP4": "MXFP4A16",
}


def scheme_for_rule(kind: str, own: Scheme) -> Scheme | None:
    return own if own.weights.partition("_")[0] == kind else SCHEMES.get(BY_WEIGHTS.get(kind, kind))


def scheme_of(kind: TensorType) -> Scheme | None:
    """The first that would give a tensor this type."""
    weights = kind.type, kind.type.rstrip("0123456789")
    alike = (each for each in SCHEMES.values() if each.activations == kind.activations)
    return next((each for each in alike if each.weights in weights), None)
