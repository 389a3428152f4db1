"""Compares an exported file's predictions with the source's, at llama-perplexity's positions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from workers.data.windows import pack_array, scored_positions, unpack_array
from workers.stages.passes import Hidden, ModelOutput, Pass, running
from workers.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from workers.model.runner import BlockRunner

_LOGITS_AT_ONCE = 2**22
RUINED = 1000.0  # The KL and loss of a position whose logits are not finite.
LARGEST_LOSS = 600  # A ruined model's perplexity must still be a number that JSON can hold.


class Predict(Pass):
    """The last range keeps hidden states, not logits: megabytes that give the exact KL."""

    stage = "evaluate"

    every_position: bool = False  # Or else only those that are scored.

    def make(self, context: Context) -> Hidden:
        with running(self.network, self.weights, context) as runner:
            states = self.begin(runner, context)
            for block in runner.blocks(self.blocks):
                states = [runner.step(block, state) for state in states]
            kept = slice(None) if self.every_position else scored_positions(states[0]["tokens"].shape[1])
            windows = [runner.head_inputs(state)[kept] for state in states] if self.is_last else states
        return Hidden(windows=runner.store(windows))


class Scores(Value):
    by_position: Blob  # The four rows of a Divergence.


class Score(ModelOutput):
    """One shard: both models' last hidden states go through their own heads. `weights` are the source's."""

    stage = "evaluate"

    tokens: Blob
    reference: Ref
    candidate: Ref
    candidate_weights: Weights

    def make(self, context: Context) -> Scores:
        import torch

        from quantfleet_kernels.metrics import compare_logits

        tokens = unpack_array(context.blobs.get(self.tokens))
        following = tokens[:, 1:][:, scored_positions(tokens.shape[1])]
        with (
            running(self.network, self.weights, context) as source,
            running(self.network, self.candidate_weights, context) as variant,
        ):
            theirs = _logits(source, self.reference, context)
            ours = _logits(variant, self.candidate, context)
            slices = (torch.stack(pair) for pair in zip(theirs, ours, strict=True))
            targets = torch.tensor(following.reshape(-1), dtype=torch.long, device=source.device)
            scores = torch.stack(compare_logits(slices, targets)).cpu().numpy()
        is_ruined = ~np.isfinite(scores).all(axis=0)
        scores = np.nan_to_num(scores, nan=RUINED, posinf=RUINED, neginf=RUINED)
        scores[3, is_ruined] = 0
        return Scores(by_position=context.blobs.put(pack_array(scores)))


def _logits(runner: "BlockRunner", head_inputs: Ref, context: Context) -> Iterator["Tensor"]:
    import torch

    hidden = torch.cat(runner.load(context.load(head_inputs, Hidden).windows))
    return runner.logit_slices(hidden, max(1, _LOGITS_AT_ONCE // len(hidden)))


class Quality(Value):
    """KL is from the source to the variant, in nats. Each error is a standard error over positions."""

    positions: int
    kl_mean: float
    kl_mean_error: float
    kl_median: float | None  # llama-perplexity does not always give these two.
    kl_p99: float | None
    top_token_agreement: float
    perplexity: float
    perplexity_error: float
    source_perplexity: float


class Summarize(Output):
    stage = "evaluate"

    scores: tuple[Ref, ...]

    def make(self, context: Context) -> Quality:
        blobs = (context.load(ref, Scores).by_position for ref in self.scores)
        kl, source_loss, loss, same_top = np.hstack([unpack_array(context.blobs.get(blob)) for blob in blobs])
        perplexity, source_perplexity = np.exp(np.minimum([loss.mean(), source_loss.mean()], LARGEST_LOSS))
        return Quality(
            positions=len(kl),
            kl_mean=kl.mean(),
            kl_mean_error=kl.std(ddof=1) / len(kl) ** 0.5,
            kl_median=np.median(kl),
            kl_p99=np.quantile(kl, 0.99),
            top_token_agreement=same_top.mean(),
            perplexity=perplexity,
            perplexity_error=perplexity * loss.std(ddof=1) / len(loss) ** 0.5,
            source_perplexity=source_perplexity,
        )
