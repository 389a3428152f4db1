"""Makes token windows by letting the source model write."""

from collections.abc import Iterator, Sequence
from typing import Self

from cluster.outputs import Context, Output
from workers.data.windows import Windows
from workers.model.network import Network
from workers.weights import WeightReader, Weights


class WriteText(Output):
    """One window for each prompt, sampled from the source model."""

    stage = "calibrate"

    network: Network
    weights: Weights
    prompts: tuple[tuple[int, ...], ...]
    width: int
    seed: int
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Windows]]:
        from workers.devices import assigned_devices
        from workers.model.sampling import continue_prompts

        for output in batch:
            with assigned_devices(context) as devices:
                weights = WeightReader(output.weights, context)
                tokens = continue_prompts(
                    output.network, weights, devices, output.prompts, output.width, output.seed
                )
            yield output, Windows.of(tokens)
