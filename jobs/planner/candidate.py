"""Checks that someone's GGUF file is the source model in another type, before it is measured as one."""

from cluster.errors import InputError
from jobs.planner.model import model_tokens
from jobs.planner.request import Request
from workers.containers.base import TensorMap
from workers.containers.gguf.container import computed_tensors, scale_names
from workers.containers.gguf.names import gguf_slots
from workers.model.model import Model
from workers.sources.gguf_source import vocabulary_hash
from workers.tensors import can_decode


def _shapes(model: Model) -> tuple[set[str], dict[str, tuple[int, ...]]]:
    """The tensors that a file must have, and the shapes of all that it may."""
    tensor_map = TensorMap(model, gguf_slots(model))
    shapes = {name: tensor_map.shape(name) for name in tensor_map.stacks}
    if model.can_run:
        required = {tensor_map.slots[name].name for name in model.description.specs}
        shapes["output.weight"] = model.description.specs[model.network.head_weight].shape
    else:
        required = set(shapes)
        shapes |= {"output.weight": model.head.shape} if model.head else {}
    scales = {name: shape[:-2] or (1,) for weight, shape in shapes.items() for name in scale_names(weight)}
    return required, scales | shapes | {
        tensor: (len(values),) for tensor, values in computed_tensors(model).items()
    }


def check_candidate(request: Request, model: Model) -> None:
    if not request.recipe.eval_tokens:
        raise InputError("An eval job with no tokens would measure nothing. Set --eval-tokens above 0.")
    name = request.candidate[0].name
    mismatch = f"{name} was not made from {model.source.id}"
    advice = "Give the model that it was made from as --model."
    entries = {entry.name: entry for file in request.candidate for entry in file.tensors}
    required, shapes = _shapes(model)
    if missing := sorted(required - entries.keys()):
        raise InputError(f"{mismatch}, or parts of it are missing: it lacks {missing[0]}. {advice}")
    for entry in entries.values():
        if entry.shape != shapes.get(entry.name):
            expected = list(shapes[entry.name]) if entry.name in shapes else "no such tensor"
            raise InputError(
                f"{mismatch}: its {entry.name} is {list(entry.shape)}, against {expected}. {advice}"
            )
    undecodable = sorted(kind for kind in {entry.type for entry in entries.values()} if not can_decode(kind))
    if undecodable and model.can_run:
        raise InputError(f"{name} has {undecodable[0]} tensors, which the gguf package cannot decode.")
    if request.candidate_vocabulary != vocabulary_hash(model_tokens(model)):
        raise InputError(f"{mismatch}: their vocabularies differ. {advice}")
