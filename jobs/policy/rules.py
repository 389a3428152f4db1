"""Users' `PATTERN=TYPE` rules, in llama-quantize's form."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from cluster.errors import InputError
from jobs.policy.schemes import BY_WEIGHTS, SCHEMES
from quantfleet_kernels.formats import FORMATS
from workers.bounded import OverLimit, bounded
from workers.containers.base import TensorType

MAX_RULE_LENGTH = 512
_SECONDS_FOR_EACH_NAME = 50e-6
_TYPES = list(dict.fromkeys([*FORMATS, *BY_WEIGHTS, *SCHEMES]))


@dataclass(frozen=True)
class TypeRule:
    pattern: re.Pattern[str]
    type: str

    def __str__(self) -> str:
        return f"{self.pattern.pattern}={self.type}"


def parse_pattern(text: str) -> re.Pattern[str]:
    if not 0 < len(text) <= MAX_RULE_LENGTH:
        raise ValueError(f"a pattern has 1 to {MAX_RULE_LENGTH} characters, not {len(text)}")
    try:
        return re.compile(text, re.IGNORECASE)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern {text!r} is not a regular expression ({error})") from None


def search_all(patterns: Sequence[re.Pattern[str]], names: Collection[str]) -> list[list[str]]:
    """The names that each pattern is found in. A pattern that backtracks without end is refused."""
    found: list[list[str]] = []
    searches = (list(filter(pattern.search, names)) for pattern in patterns)
    seconds = _SECONDS_FOR_EACH_NAME * max(len(names), 100)
    try:
        for matched in bounded(searches, seconds, extra_seconds=seconds) if patterns else ():
            found.append(matched)
    except OverLimit as error:
        raise InputError(
            f"The pattern {patterns[len(found)].pattern} {error}. "
            "Write it without one repetition inside another."
        ) from None
    return found


def parse_rule(text: str) -> TypeRule:
    pattern, _, type_name = (part.strip() for part in text.rpartition("="))
    if not pattern or len(text) > MAX_RULE_LENGTH:
        raise ValueError(
            f"{text[:80]!r} is not a rule. Write PATTERN=TYPE, such as ffn_down=Q6_K, "
            f"in at most {MAX_RULE_LENGTH} characters"
        )
    if type_name.upper() not in _TYPES:
        raise ValueError(f"the rule {text!r} names an unknown type. The types are {', '.join(_TYPES)}")
    return TypeRule(parse_pattern(pattern), type_name.upper())


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    near = [by_lower[match] for match in difflib.get_close_matches(word.lower(), by_lower, cutoff=0.5)]
    return f" Did you mean {' or '.join(near)}?" if near else ""


def matches_nothing(what: str, pattern: str, names: Iterable[str], advice: str) -> InputError:
    """Suggests whole names and their beginnings, since a wrong prefix is the usual mistake."""
    split = [re.sub(r"\.\d+\.", ".0.", name).split(".") for name in names]
    choices = sorted({".".join(parts[:end]) for parts in split for end in range(1, len(parts) + 1)})
    near = did_you_mean(re.sub(r"\.\*|[\^$\\]", "", pattern), choices)
    return InputError(f"{what} matches no tensor.{near} {advice}")


@dataclass(frozen=True)
class Choice(TensorType):
    """A tensor's type, and why it has it."""

    rule: str
    fallbacks: tuple[str, ...] = ()
    is_fixed: bool = False  # By a rule or by protection, so a target size must leave it alone.
    pinned_by: TypeRule | None = None
    spared_from: TypeRule | None = None
    is_as_published: bool = False  # The source has it in this type already, and no value changes.

    @classmethod
    def pinned(cls, kind: str, rule: TypeRule) -> "Choice":
        return cls(kind, f"rule {rule}", is_fixed=True, pinned_by=rule)

    @classmethod
    def protected(cls, kind: str, subject: str, matching: Sequence[TypeRule]) -> "Choice":
        passed_over = f" from {matching[0]}, which does not name it" if matching else ""
        return cls(
            kind, f"{subject}: protected{passed_over}", is_fixed=True, spared_from=next(iter(matching), None)
        )
