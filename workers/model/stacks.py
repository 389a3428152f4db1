"""Experts that a file stacks in one tensor, as the separate matrices that they stand for."""

import re
from collections.abc import Iterable, Mapping, Sequence

from workers.model.config import MAX_EXPERTS
from workers.tensors import Cut, TensorEntry

FUSED_IN_VLLM = {
    "gate_up_proj.weight": "w13_weight",
    "gate_up_proj.bias": "w13_bias",
    "down_proj.weight": "w2_weight",
    "down_proj.bias": "w2_bias",
}


def cut_apart(
    entry: TensorEntry, names: Sequence[str], *, is_transposed: bool = False, is_interleaved: bool = False
) -> list[TensorEntry]:
    """One tensor for each name. They share the entry's outputs equally: in runs, or else in turns."""
    if not is_transposed and list(names) == [entry.name]:
        return [entry]
    rows, *columns = reversed(entry.shape) if is_transposed else entry.shape
    shape, size = (rows // len(names), *columns), entry.size // len(names)
    parts = []
    for index, name in enumerate(names):
        place: dict[str, object] = {"offset": entry.offset + index * size, "size": size}
        if is_transposed or (is_interleaved and len(names) > 1):
            first, step = (index, len(names)) if is_interleaved else (index * shape[0], 1)
            place = {
                "cut": Cut(run_shape=entry.shape, is_transposed=is_transposed, first_row=first, row_step=step)
            }
        parts.append(entry.model_copy(update={"name": name, "shape": shape, **place}))
    return parts


def is_stack(entry: TensorEntry) -> bool:
    return len(entry.shape) > 1 and entry.shape[0] <= MAX_EXPERTS and entry.size > 0


def unstack(entry: TensorEntry) -> list[TensorEntry]:
    """Each expert's run, named as in `ffn_up_exps.weight[3]`."""
    size = entry.size // entry.shape[0]
    one = {"type": entry.type, "shape": entry.shape[1:], "size": size}
    experts = range(entry.shape[0])
    return [TensorEntry(name=f"{entry.name}[{n}]", offset=entry.offset + n * size, **one) for n in experts]


def expert_name(stack: str, expert: int, part: str) -> str:
    """vLLM loads quantized experts as modules of their own, in a list called `experts` beside the router."""
    parent = stack.removesuffix(".weight").rpartition(".")[0].removesuffix(".experts")
    return f"{parent}.experts.{expert}.{part}"


def cuts_by_shape(entries: Mapping[str, TensorEntry]) -> dict[str, list[TensorEntry]]:
    """For stacks that no model describes. Only a pair whose shapes show it to be [outputs, inputs] is cut."""
    cuts = {}
    for name, entry in entries.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            continue
        gate_up, down = (entries.get(f"{found[1]}.{kind}_proj") for kind in ("gate_up", "down"))
        if not (gate_up and down and len(down.shape) == 3 and is_stack(entry)):
            continue
        if gate_up.shape[1:] == (2 * down.shape[2], down.shape[1]):
            kinds = [f"{kind}_proj.weight" for kind in found[2].split("_")]
            cuts[name] = [
                part
                for expert, run in enumerate(unstack(entry))
                for part in cut_apart(run, [expert_name(name, expert, kind) for kind in kinds])
            ]
    return cuts


def gguf_cuts(entries: Iterable[TensorEntry]) -> dict[str, list[TensorEntry]]:
    return {entry.name: unstack(entry) for entry in entries if len(entry.shape) == 3 and is_stack(entry)}


def with_cuts(
    entries: Mapping[str, TensorEntry], cuts: Mapping[str, list[TensorEntry]]
) -> dict[str, TensorEntry]:
    return {part.name: part for name, entry in entries.items() for part in cuts.get(name, [entry])}
