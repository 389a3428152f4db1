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


def _bounded(figure: float, worst: float) -> float:
    """Rounded logits can put a KL just below zero, and a ruined model's is no number that JSON can hold."""
    return max(0.0, figure) if np.isfinite(figure) else worst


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
        largest = np.exp(LARGEST_LOSS)
        return Quality(
            positions=self.count * (self.width - 1 - self.width // 2),
            kl_mean=_bounded(said.kl, RUINED),
            kl_mean_error=_bounded(said.kl_error, RUINED),
            kl_median=None if said.kl_median is None else _bounded(said.kl_median, RUINED),
            kl_p99=None if said.kl_p99 is None else _bounded(said.kl_p99, RUINED),
            top_token_agreement=said.same_top_percent / 100,
            perplexity=_bounded(said.perplexity, largest),
            perplexity_error=_bounded(said.perplexity_error, largest),
            source_perplexity=_bounded(said.perplexity * np.exp(-said.log_ratio), largest),
        )


def pooled(counts: np.ndarray, means: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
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
        kl, kl_error = pooled(counts, each("kl_mean"), each("kl_mean_error"))
        loss, loss_error = pooled(counts, np.log(perplexities), each("perplexity_error") / perplexities)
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
