"""Users' `PATTERN=TYPE` rules, in llama-quantize's form."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from quantfleet_kernels.formats import FORMATS

MAX_RULE_LENGTH = 512


@dataclass(frozen=True)
class TypeRule:
    pattern: re.Pattern[str]
    type: str

    def __str__(self) -> str:
        return f"{self.pattern.pattern}={self.type}"


def parse_rule(text: str) -> TypeRule:
    pattern, _, type_name = (part.strip() for part in text.rpartition("="))
    if not pattern or len(text) > MAX_RULE_LENGTH:
        raise ValueError(
            f"{text[:80]!r} is not a rule. Write PATTERN=TYPE, such as ffn_down=Q6_K, "
            f"in at most {MAX_RULE_LENGTH} characters"
        )
    if type_name.upper() not in FORMATS:
        raise ValueError(f"the rule {text!r} names an unknown type. The types are {', '.join(FORMATS)}")
    try:
        return TypeRule(re.compile(pattern, re.IGNORECASE), type_name.upper())
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern in {text!r} is not a regular expression ({error})") from None


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    near = [by_lower[match] for match in difflib.get_close_matches(word.lower(), by_lower, cutoff=0.5)]
    return f" Did you mean {' or '.join(near)}?" if near else ""
