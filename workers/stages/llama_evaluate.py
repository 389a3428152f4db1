"""Evaluates with llama-perplexity: the source's logits, a file's divergence from them, and all runs' mean."""

from functools import partial

import numpy as np

from cluster.blobs import Blob
from cluster.outputs import Context, Output, Ref
from workers.runtimes.llama_tools import compare_logits, save_logits
from workers.stages.evaluate import LARGEST_LOSS, RUINED, Quality
from workers.stages.verify import InRuntime, on_disk
from workers.tensors import StoredFile


class SaveLogits(InRuntime):
    stage = "evaluate"

    text: Blob
    width: int
    count: int

    def make(self, context: Context) -> StoredFile:
        runtime, text = self.installed(), context.blobs.get(self.text)
        with on_disk(self.files, context) as folder:
            saved = save_logits(
                runtime, folder / min(self.files), text, self.width, self.count, context.threads
            )
            with saved.open("rb") as file:
                return StoredFile.of(context.blobs.put_stream(iter(partial(file.read, 2**24), b"")))


class CompareLogits(InRuntime):
    stage = "evaluate"

    logits: Ref
    width: int
    count: int

    def make(self, context: Context) -> Quality:
        runtime, sizes = self.installed(), (self.width, self.count)
        with on_disk(self.files | {"logits": self.logits}, context) as folder:
            said = compare_logits(
                runtime, folder / min(self.files), folder / "logits", *sizes, context.threads
            )
        figures = {
            "kl_mean": said.kl,
            "kl_mean_error": said.kl_error,
            "kl_median": said.kl_median,
            "kl_p99": said.kl_p99,
            "perplexity": said.perplexity,
            "perplexity_error": said.perplexity_error,
            "source_perplexity": said.perplexity * np.exp(-said.log_ratio),
        }
        # A ruined model's figures must still be numbers that JSON can hold.
        worst = {name: RUINED if name.startswith("kl") else np.exp(LARGEST_LOSS) for name in figures}
        return Quality(
            positions=self.count * (self.width - 1 - self.width // 2),
            top_token_agreement=said.same_top_percent / 100,
            **{name: x if x is None or np.isfinite(x) else worst[name] for name, x in figures.items()},
        )


def _pooled(counts: np.ndarray, means: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """The mean over all positions and its standard error, from those of each run."""
    mean, total = np.average(means, weights=counts), counts.sum()
    squares = errors**2 * counts * (counts - 1) + counts * (means - mean) ** 2
    return float(mean), float(np.sqrt(squares.sum() / total / (total - 1)))


class PoolQualities(Output):
    """Percentiles of the whole do not follow from those of its runs, so there are none."""

    stage = "evaluate"

    runs: tuple[Ref, ...]

    def make(self, context: Context) -> Quality:
        def each(figure: str) -> np.ndarray:
            return np.array([getattr(context.load(ref, Quality), figure) for ref in self.runs], np.float64)

        counts, perplexities = each("positions"), each("perplexity")
        kl, kl_error = _pooled(counts, each("kl_mean"), each("kl_mean_error"))
        loss, loss_error = _pooled(counts, np.log(perplexities), each("perplexity_error") / perplexities)
        return Quality(
            positions=counts.sum(),
            kl_mean=kl,
            kl_mean_error=kl_error,
            kl_median=None,
            kl_p99=None,
            top_token_agreement=np.average(each("top_token_agreement"), weights=counts),
            perplexity=np.exp(loss),
            perplexity_error=np.exp(loss) * loss_error,
            source_perplexity=np.exp(np.average(np.log(each("source_perplexity")), weights=counts)),
        )
