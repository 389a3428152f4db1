"""The ways to choose codes, as what each needs."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Method:
    name: str
    uses_importance: bool = False  # Each column's mean squared input, from calibration or an imatrix file.
    uses_hessians: bool = False  # For error feedback. Only calibration gives them.
    folds: bool = False  # AWQ's scales go into the weights first.
    across_rows: bool = False  # Errors are fed back across a head's rows too, which takes gradients.
    in_order: bool = False  # Each block makes up for the errors of those before it, and so waits for them.

    @property
    def takes_an_imatrix(self) -> bool:
        return self.uses_importance and not self.uses_hessians

    def folding(self, folds: bool) -> "Method":
        """The same solver with or without AWQ's scales, if there is such a method."""
        if self in EFFORTS:  # These fold wherever the model lets them.
            return self
        return _BY_NEEDS.get((self.uses_importance, self.uses_hessians, folds), self)


RTN = Method("rtn")
IMATRIX = Method("imatrix", uses_importance=True)
GPTQ = Method("gptq", uses_importance=True, uses_hessians=True)
AWQ = Method("awq", uses_importance=True, folds=True)
AWQ_GPTQ = Method("awq+gptq", uses_importance=True, uses_hessians=True, folds=True)
STANDARD = replace(AWQ_GPTQ, name="standard", across_rows=True)
BEST = replace(STANDARD, name="best", in_order=True)
EFFORTS = (STANDARD, BEST)
_PLAIN = (RTN, IMATRIX, GPTQ, AWQ, AWQ_GPTQ)
METHODS = {method.name: method for method in (*_PLAIN, *EFFORTS)}
_BY_NEEDS = {(each.uses_importance, each.uses_hessians, each.folds): each for each in _PLAIN}
