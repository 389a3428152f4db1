"""Makes token windows by letting the source model write."""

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

    def make(self, context: Context) -> Windows:
        from workers.devices import assigned_devices
        from workers.model.sampling import continue_prompts

        with assigned_devices(context) as devices:
            weights = WeightReader(self.weights, context)
            tokens = continue_prompts(self.network, weights, devices, self.prompts, self.width, self.seed)
        return Windows.of(tokens)
