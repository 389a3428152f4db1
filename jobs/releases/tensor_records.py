"""What the manifest and a dry run say of each tensor."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from jobs.planner.gguf_files import computed_tensors, table_lines
from jobs.planner.model import Model
from jobs.planner.safetensors_files import stored_as
from jobs.planner.variants import PlannedTensor, PlannedVariant, method_name
from jobs.releases.manifest import TensorRecord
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
    scheme, smoothed = variant.scheme, {module for fold in variant.folds for module in fold.consumers}
    stacks: dict[str, list[PlannedTensor]] = {}
    for tensor in variant.tensors:
        stacks.setdefault(tensor.name if scheme else tensor.spec.gguf, []).append(tensor)
    computed = {} if scheme else computed_tensors(model)
    records = [
        plain_record((name, "F32", (len(v),)), "computed from the config") for name, v in computed.items()
    ]
    for name, stack in stacks.items():
        first, met = stack[0], [outcomes.get(tensor.name, Outcome()) for tensor in stack]
        spec, choice = first.spec, first.choice
        if scheme:
            shape, scales = spec.source_shape, []
            size = sum(stored_bytes(*part[1:]) for part in stored_as(first, scheme, model.dtype))
        else:
            (_, _, shape), *scales = table_lines([tensor.spec for tensor in stack], choice)
            size = stored_bytes(choice.type, shape)
        solver = Counter(outcome.method or first.solver for outcome in met).most_common(1)[0][0]
        records.append(
            TensorRecord(
                name=name,
                source_name=model.source_name(spec),
                shape=shape,
                type=choice.type,
                size=size,
                rule=choice.rule,
                method=solver and method_name(solver, spec.module in smoothed),
                fallbacks=(*choice.fallbacks, *_notes(stack, met)),
            )
        )
        records += [plain_record(scale, "tensor scale") for scale in scales]
    return records
