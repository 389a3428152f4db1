"""The sizes that publishers ship, and the names of the mixes that are measured to match them."""

from collections.abc import Mapping

from cluster.errors import InputError
from jobs.policy.mixes import MIXES
from workers.tensors import FLOAT_TYPES

# QF-Q4_K_M is measured, and no larger than Q4_K_M. The Hub reads a file's type from the end of its name.
MEASURED_PREFIX = "QF-"
MEASURED_MIXES = {MEASURED_PREFIX + name: name for name in MIXES if name not in ("NVFP4", *FLOAT_TYPES)}
RUNGS = (  # From the largest down.
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "IQ4_XS", "Q3_K_M", "IQ3_M", "IQ3_XS"),
    *("IQ3_XXS", "Q2_K", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
)
VLLM_RUNGS = ("W4A16", "NVFP4A16", "NVFP4A4", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK")
_LEAST_STEP = 0.02  # Of a file's size.
_LEAST_PARAMETERS_FOR_IQ1 = 20 * 10**9


class Unsuitable(InputError):
    """The model cannot have this scheme, though nothing is wrong with the recipe. A ladder does without."""


def distinct_rungs(sizes: Mapping[str, int]) -> list[str]:
    """Rows that fall back to wider types bring rungs together. Then the widest name is the truest."""
    kept = [RUNGS[0]]
    for name in RUNGS[1:]:
        kept += [name] if sizes[name] < (1 - _LEAST_STEP) * sizes[kept[-1]] else []
    return kept


def suitable_rungs(sizes: Mapping[str, int], parameters: int) -> list[str]:
    is_large = parameters >= _LEAST_PARAMETERS_FOR_IQ1
    return [name for name in distinct_rungs(sizes) if is_large or not name.startswith("IQ1")]
