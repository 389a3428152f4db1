"""A variant's tensors in a few lines, however many it has."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from cluster.sizes import format_size
from jobs.releases.manifest import TensorRecord, VariantRecord
from jobs.releases.markdown import code, joined, page, shortened, table

_MAX_ROWS = 20
_MAX_PATTERNS = 4
_MAX_NUMBERS = 16
_MAX_CHARACTERS = 200
Groups = dict[tuple[str, ...], list[TensorRecord]]


def _pattern(names: list[str]) -> str:
    """Of names that differ only in their numbers. Those that vary are listed if few, or else starred."""
    parts = []
    for column in zip(*(name.split(".") for name in names), strict=True):
        values = sorted(set(column), key=lambda number: (len(number), number))
        listed = "*" if values[_MAX_NUMBERS:] else f"{{{','.join(values)}}}"
        parts.append(listed if values[1:] else values[0])
    return shortened(".".join(parts), _MAX_CHARACTERS)


def name_patterns(names: Iterable[str]) -> list[str]:
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "0", name)].append(name)
    patterns = [_pattern(each) for each in alike.values()]
    return patterns[:_MAX_PATTERNS] + (["…"] if patterns[_MAX_PATTERNS:] else [])


def _size(tensors: Sequence[TensorRecord]) -> int:
    return sum(tensor.size for tensor in tensors)


def _grouped(variant: VariantRecord, keys: Callable[[TensorRecord], Iterable[tuple[str, ...]]]) -> Groups:
    """The largest group first."""
    groups = defaultdict(list)
    for tensor in variant.tensors:
        for key in keys(tensor):
            groups[key].append(tensor)
    return dict(sorted(groups.items(), key=lambda item: -_size(item[1])))


def type_mix(variant: VariantRecord) -> str:
    """Each type's share of the bytes."""
    total = max(_size(variant.tensors), 1)
    shares = {kind: _size(each) / total for (kind,), each in _grouped(variant, lambda t: [(t.type,)]).items()}
    return ", ".join(f"{kind} {f'{part:.0%}' if part >= 0.01 else '<1%'}" for kind, part in shares.items())


def _reasons_table(title: str, groups: Groups) -> str:
    rows = []
    for (reason, kind), tensors in list(groups.items())[:_MAX_ROWS]:
        count, size = f"{len(tensors):,}", format_size(_size(tensors))
        names = joined(map(code, name_patterns(tensor.name for tensor in tensors)))
        rows.append([shortened(reason, _MAX_CHARACTERS), kind, count, size, names])
    rest = f"The manifest has {len(groups) - _MAX_ROWS:,} more." if len(groups) > _MAX_ROWS else ""
    return page(table([title, "Type", ">Tensors", ">Size", "Names"], rows), rest).rstrip()


def reasons_tables(variant: VariantRecord) -> list[str]:
    rules = _grouped(variant, lambda t: [(t.rule, t.type)])
    fallbacks = _grouped(variant, lambda t: [(why, t.type) for why in t.fallbacks])
    return [_reasons_table("Chosen by", rules), _reasons_table("Fallback", fallbacks)]
