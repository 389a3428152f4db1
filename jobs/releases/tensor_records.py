"""What the manifest and a dry run say of each tensor."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from jobs.planner.variants import PlannedTensor, PlannedVariant
from jobs.policy.methods import METHODS
from jobs.releases.manifest import TensorRecord
from workers.model.model import Model
from workers.stages.quantize import Outcome
from workers.tensors import TensorInfo, stored_bytes


def plain_record(tensor: TensorInfo, rule: str, source_name: str | None = None) -> TensorRecord:
    name, kind, shape = tensor
    size = stored_bytes(kind, shape)
    return TensorRecord(
        name=name,
        source_name=source_name,
        shape=shape,
        type=kind,
        size=size,
        rule=rule,
        method=None,
        fallbacks=(),
    )


def _notes(stack: Sequence[PlannedTensor], outcomes: Sequence[Outcome]) -> Iterator[str]:
    experts: dict[str, list[str]] = {}
    for tensor, outcome in zip(stack, outcomes, strict=True):
        for note in outcome.notes:
            experts.setdefault(note, []).append(str(tensor.spec.expert))
    for note, numbers in experts.items():
        yield f"expert{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {note}" if len(stack) > 1 else note


def tensor_records(
    model: Model, variant: PlannedVariant, outcomes: Mapping[str, Outcome]
) -> list[TensorRecord]:
    """In safetensors, a record covers all the tensors that stand for a matrix. In GGUF, all its experts."""
    folded, records = {module for fold in variant.folds for module in fold.consumers}, []
    planned = {tensor.spec.name: tensor for tensor in variant.tensors}
    for name, slots in variant.placement.stacks.items():
        stack = [planned[slot.spec.name] for slot in slots]
        first, met = stack[0], [outcomes.get(slot.key, Outcome()) for slot in slots]
        solver = Counter(METHODS.get(each.method or "", first.solver) for each in met).most_common(1)[0][0]
        records.append(
            TensorRecord(
                name=name,
                source_name=model.source_name(first.spec),
                shape=variant.placement.shape(name),
                type=first.type,
                size=variant.layout.sizes[name],
                rule=first.choice.rule,
                method=solver.folding(first.spec.module in folded).name if solver else None,
                fallbacks=(*first.choice.fallbacks, *_notes(stack, met)),
            )
        )
    return records + [plain_record(*extra) for extra in variant.layout.extras.items()]
