"""Spends a size budget where it saves the most KL: a multiple-choice knapsack, solved by HiGHS."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from quantfleet_kernels.formats import ALL_FORMATS
from workers.stages.costs import Costs
from workers.stages.gradients import SENSITIVITY_STAGE

Options = Mapping[str, Mapping[str, tuple[int, float]]]  # By tensor, then type: its size and its cost.
CostTable = Mapping[str, Mapping[str, float]]  # By tensor, then type.
# The head and embeddings are the largest single choices, and their costs depend most on the text.
_ENDS = ("token_embd.weight", "output.weight")
_CAUTION = 3  # One trial multiplies their costs by this, in case the text understates them.
_LEAST_SAVING = 0.05  # Of the KL, at those costs. A trial cannot tell closer mixes apart.
_DOUBT = 1.25  # A mix whose estimate is further than this above the best is not worth a trial on text.


def cheapest(options: Options, budget: int, slack: int) -> dict[str, str]:
    """The types of least cost within the budget, with at most `slack` of it unspent if that can be."""
    from scipy import sparse
    from scipy.optimize import LinearConstraint, milp

    choices = [(name, kind) for name, types in options.items() for kind in types]
    sizes, costs = np.array([options[name][kind] for name, kind in choices]).T
    rows = np.repeat(np.arange(len(options)), [len(types) for types in options.values()])
    one_each = LinearConstraint(sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows))))), 1, 1)
    # The solver's tolerances are absolute, so both rows are brought near a typical entry of one.
    unit, costs = np.median(sizes), costs / (np.median(costs[costs > 0]) if costs.any() else 1)
    for least in (budget - slack, 0):
        for margin in (0, 1e-6, 1e-4):
            fits = LinearConstraint(sizes / unit, least / unit, budget * (1 - margin) / unit)
            limits = {"mip_rel_gap": 1e-3, "node_limit": 20_000}  # No time limit: it would not be repeatable.
            found = milp(costs, integrality=1, bounds=(0, 1), constraints=[one_each, fits], options=limits).x
            if found is None:
                break
            if sizes[found > 0.5].sum() <= budget:
                return dict(choice for choice, share in zip(choices, found, strict=True) if share > 0.5)
    return {name: min(types, key=types.__getitem__) for name, types in options.items()}


def extrapolated(measured: Mapping[str, float], types: Iterable[str]) -> dict[str, float]:
    """A cost for each type, from the narrowest up. Past a measured one, each bit leaves a quarter of it."""
    costs, cost, bits = {}, 0.0, 0.0
    for kind in types:
        own = ALL_FORMATS[kind].bits
        cost, bits = measured.get(kind, cost * 4 ** (bits - own)), own
        costs[kind] = cost
    return costs


def _estimate(mix: Mapping[str, str], costs: CostTable) -> float:
    return sum(costs[name][kind] for name, kind in mix.items())


class Allocations(Value):
    types: list[dict[str, str]]  # The best few.


class Allocate(Output):
    stage = SENSITIVITY_STAGE
    revision = 3

    costs: tuple[Ref, ...]
    sizes: dict[str, dict[str, int]]
    floor: dict[str, int]
    budget: int
    slack: int

    def make(self, context: Context) -> Allocations:
        measured: dict[str, dict[str, float]] = {name: defaultdict(float) for name in self.sizes}
        for ref in self.costs:
            for name, by_type in context.load(ref, Costs).by_tensor.items():
                for kind, cost in by_type.items():
                    measured[name][kind] += cost
        costs = {
            name: extrapolated(measured[name], sorted(types, key=types.__getitem__))
            for name, types in self.sizes.items()
        }
        return Allocations(types=self.worth_a_trial(costs))

    def worth_a_trial(self, costs: CostTable) -> list[dict[str, str]]:
        """The mix with the least estimate, then those that real text may show to be better."""
        cautious = {
            name: {kind: cost * (_CAUTION if name in _ENDS else 1) for kind, cost in types.items()}
            for name, types in costs.items()
        }
        best, wider_ends = self._solve(costs, {}), self._solve(cautious, {})
        found = [best]
        if _estimate(wider_ends, cautious) < (1 - _LEAST_SAVING) * _estimate(best, cautious):
            found.append(wider_ends)
        if self.floor:
            like_fixed = self._solve(costs, self.floor)
            if like_fixed not in found and _estimate(like_fixed, costs) <= _DOUBT * _estimate(best, costs):
                found.append(like_fixed)
        return found

    def _solve(self, costs: CostTable, floor: Mapping[str, int]) -> dict[str, str]:
        options = {
            name: {
                kind: (size, costs[name][kind]) for kind, size in types.items() if size >= floor.get(name, 0)
            }
            for name, types in self.sizes.items()
        }
        return cheapest(options, self.budget, self.slack) if options else {}
