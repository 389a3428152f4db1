"""The scales in a file that a runtime rounds activations under, found from calibration's peaks."""

from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from quantfleet_kernels.formats import cache_scale, input_scale
from workers.containers.base import Cached
from workers.statistics.folding import Folding
from workers.statistics.sums import load_sums
from workers.values import Values


class StaticScale(Value):
    number: float  # As the file holds it.


class ScaleInputs(Output):
    """One NVFP4 divisor for all that read an input. Experts share theirs, so a cold one has one too."""

    stage = "quantize"
    revision = 2

    sums: Ref
    readers: tuple[Values, ...]  # All the experts, or the one matrix.

    def make(self, context: Context) -> StaticScale:
        sums, peak = load_sums(self.sums, context), 0.0
        for values in self.readers:
            for index, module in enumerate(values.batch.modules):
                scales = values.consumes.load(index, context) if values.consumes else 1
                peak = max(peak, float((sums[module].peaks / scales).max()) if module in sums else 0)
        return StaticScale(number=1 / input_scale(peak))


class ScaleCache(Output):
    stage = "quantize"

    sums: Ref
    attention: str
    of: Cached
    folded: Folding | None  # What the values are divided by.
    covers_queries: bool  # vLLM may round them too, and for ModelOpt under the keys' scale.

    def make(self, context: Context) -> StaticScale:
        sums = load_sums(self.sums, context)
        peaks = sums[f"{self.attention}.{self.of}"].peaks
        peak = (peaks / self.folded.load(0, context) if self.folded else peaks).max()
        if self.covers_queries:
            peak = max(peak, sums[f"{self.attention}.queries"].peaks.max())
        return StaticScale(number=cache_scale(float(peak)))
