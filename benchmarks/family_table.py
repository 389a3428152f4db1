"""Writes the table of GGUF families into docs/models.md. A test fails until it is up to date.

python -m benchmarks.family_table
"""

import re
from collections import defaultdict

import transformers

from benchmarks.tools import CHECKOUT
from workers.containers.gguf.families import FAMILIES, READ_BACK
from workers.containers.gguf.mmproj import TOWERS

PAGE = CHECKOUT / "docs/models.md"
# Add a model here once a release of its real weights has passed llama.cpp's gates.
REAL_WEIGHTS = {
    "gpt2": "GPT-2",
    "granitemoe": "Granite 3.1 1B-A400M",
    "llama": "SmolLM2 135M to 1.7B; SmolVLM-256M, with its mmproj",
    "smollm3": "SmolLM3-3B",
}
_TITLES = ("Language model", "From a checkpoint", "From a GGUF", "mmproj, of", "Real weights that have run")
_OURS, _THEIRS = "any method", "by llama.cpp"


def family_table() -> str:
    towers = defaultdict(list)
    for outer in TOWERS:
        towers[transformers.AutoConfig.for_model(outer).get_text_config().model_type].append(f"`{outer}`")
    rows = [_TITLES, ("---",) * len(_TITLES)]
    for name in sorted(FAMILIES):
        from_gguf, real = _OURS if name in READ_BACK else _THEIRS, REAL_WEIGHTS.get(name, "none")
        rows.append((f"`{name}`", _OURS, from_gguf, ", ".join(towers[name]), real))
    rows.append(("Any other", _THEIRS, _THEIRS, "", "Pythia-160M"))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_table(page: str) -> str:
    updated, count = re.subn(rf"^\| {_TITLES[0]} \|.*\n(\|.*\n)*", family_table(), page, flags=re.MULTILINE)
    assert count == 1, f"{PAGE} must have one table whose first title is {_TITLES[0]!r}"
    return updated


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
