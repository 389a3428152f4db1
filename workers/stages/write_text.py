"""Makes token windows by letting the source model write."""

from collections.abc import Iterator, Sequence
from typing import Self

from pydantic import SerializeAsAny

from cluster.outputs import Context, Output
from workers.architectures.base import Architecture
from workers.data.windows import Windows
from workers.weights import StoredWeights, WeightReader


class WriteText(Output):
    """One window for each prompt, sampled from the source model."""

    stage = "calibrate"

    architecture: SerializeAsAny[Architecture]
    weights: StoredWeights
    prompts: tuple[tuple[int, ...], ...]
    width: int
    seed: int
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Windows]]:
        from workers.devices import assigned_devices
        from workers.sampling import continue_prompts, load_whole_model

        for output in batch:
            with assigned_devices(context) as devices:
                model = load_whole_model(output.architecture, WeightReader(output.weights, context), devices)
                tokens = continue_prompts(model, output.prompts, output.width, output.seed)
                del model
            yield output, Windows.of(tokens)
