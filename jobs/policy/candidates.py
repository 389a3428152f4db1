"""The types that a measured mix may give each tensor, and those that are worth encoding to compare."""

from collections import Counter
from collections.abc import Mapping

from quantfleet_kernels.formats import FORMATS
from workers.containers.gguf.names import stem_of

# By what a row's length is a multiple of. Types that another beats at the same size or less are left out.
_TYPES = {
    256: (
        *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S"),
        *("IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"),
    ),
    32: ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0", "F16"),
    1: ("F16",),
}
# A tensor that matters four times as much as the others earns one more bit. The bulk of a model sets the
# mean and so stays near it. A kind of tensor with a small share of the weights can stray much further.
_REACH_OF_THE_BULK, _REACH_OF_THE_REST = 1.25, 3.0
_SHARE_OF_THE_BULK = 0.1


def types_for(columns: int) -> tuple[str, ...]:
    """From the narrowest up."""
    return next(types for multiple, types in _TYPES.items() if columns % multiple == 0)


def near_the_budget(
    types: Mapping[str, tuple[str, ...]], weights: Mapping[str, int], budget: int
) -> dict[str, list[str]]:
    """Each tensor's types that are within reach of the bits that all would have, if they had the same."""
    narrowest = {name: FORMATS[own[0]].bits for name, own in types.items()}

    def fits(bits: float) -> bool:
        return sum(weights[name] * max(bits, least) for name, least in narrowest.items()) <= 8 * budget

    level = next(filter(fits, (sixteenths / 16 for sixteenths in range(256, 0, -1))), 0)
    by_kind, found = Counter[str](), {}
    for name, count in weights.items():
        by_kind[stem_of(name)] += count
    for name, own in types.items():
        is_bulk = by_kind[stem_of(name)] > _SHARE_OF_THE_BULK * by_kind.total()
        centre, reach = max(level, narrowest[name]), _REACH_OF_THE_BULK if is_bulk else _REACH_OF_THE_REST
        bits = {kind: FORMATS[kind].bits for kind in own}
        lowest = min(centre - reach, max(each for each in bits.values() if each <= centre))
        found[name] = [kind for kind in own if lowest <= bits[kind] <= centre + reach]
    return found
