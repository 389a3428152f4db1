"""Compares an exported file's predictions with the source's, at llama-perplexity's positions."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import SerializeAsAny

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Output, Ref
from cluster.parallel import read_ahead
from workers.architectures.base import Architecture
from workers.data.windows import pack_array, scored_positions, unpack_array
from workers.stages.passes import Pass, States, load_states, store_states
from workers.weights import StoredWeights, WeightReader, Weights

if TYPE_CHECKING:
    import torch

_LOGITS_AT_ONCE = 2**22
_RUINED = 1000.0  # The KL and loss of a position whose logits are not finite.


class Predict(Pass):
    """The last range keeps hidden states, not logits: megabytes that give the exact KL."""

    stage = "evaluate"

    every_position: bool = False  # Or else only those that are scored.

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, States]]:
        from workers.devices import assigned_devices

        for output in batch:
            with assigned_devices(context) as (device, *_):
                runner, hidden = output.begin(context, device)
                for block in runner.blocks(output.blocks):
                    hidden = runner.run(block, hidden)
                if output.is_last:
                    kept = slice(None) if output.every_position else scored_positions(hidden.shape[1])
                    hidden = runner.final_norm(hidden[:, kept])
            yield output, States(hidden=store_states(hidden, context))


class Scores(Value):
    by_position: Blob  # The four rows of a Divergence.


class Score(Output):
    """One shard: both models' last hidden states go through their own heads."""

    stage = "evaluate"

    architecture: SerializeAsAny[Architecture]
    tokens: Blob
    reference: Ref
    reference_weights: StoredWeights
    candidate: Ref
    candidate_weights: Weights
    device: str

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Scores]]:
        import torch

        from quantfleet_kernels.metrics import compare_logits
        from workers.devices import assigned_devices

        for output in batch:
            tokens = unpack_array(context.blobs.get(output.tokens))
            following = tokens[:, 1:][:, scored_positions(tokens.shape[1])]
            with assigned_devices(context) as (device, *_):
                targets = torch.tensor(following.reshape(-1), dtype=torch.long, device=device)
                scores = torch.stack(compare_logits(output._logits(context, device), targets)).cpu().numpy()
            is_ruined = ~np.isfinite(scores).all(axis=0)
            scores = np.nan_to_num(scores, nan=_RUINED, posinf=_RUINED, neginf=_RUINED)
            scores[3, is_ruined] = 0
            yield output, Scores(by_position=context.blobs.put(pack_array(scores)))

    def _logits(self, context: Context, device: "torch.device") -> Iterator["torch.Tensor"]:
        import torch

        states = (context.load(ref, States).hidden for ref in (self.reference, self.candidate))
        hidden = torch.stack([load_states(blob, context, device).flatten(0, 1) for blob in states])
        readers = (
            WeightReader(weights, context) for weights in (self.reference_weights, self.candidate_weights)
        )
        heads = zip(*(reader.pieces(reader.head(self.architecture)) for reader in readers), strict=True)
        for pair in read_ahead(heads):
            rows = torch.from_numpy(np.stack(pair)).to(device)
            for part in rows.split(max(1, _LOGITS_AT_ONCE // hidden.shape[1]), dim=1):
                yield hidden @ part.mT


class Quality(Value):
    """KL is from the source to the variant, in nats. Each error is a standard error over positions."""

    positions: int
    kl_mean: float
    kl_mean_error: float
    kl_median: float
    kl_p99: float
    top_token_agreement: float
    perplexity: float
    perplexity_error: float
    source_perplexity: float


class Summarize(Output):
    stage = "evaluate"

    scores: tuple[Ref, ...]

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Quality]]:
        for output in batch:
            blobs = (context.load(ref, Scores).by_position for ref in output.scores)
            kl, source_loss, loss, same_top = np.hstack(
                [unpack_array(context.blobs.get(blob)) for blob in blobs]
            )
            # A ruined model's perplexity must still be a number that JSON can hold.
            perplexity, source_perplexity = np.exp(np.minimum([loss.mean(), source_loss.mean()], 600))
            yield (
                output,
                Quality(
                    positions=len(kl),
                    kl_mean=kl.mean(),
                    kl_mean_error=kl.std(ddof=1) / len(kl) ** 0.5,
                    kl_median=np.median(kl),
                    kl_p99=np.quantile(kl, 0.99),
                    top_token_agreement=same_top.mean(),
                    perplexity=perplexity,
                    perplexity_error=perplexity * loss.std(ddof=1) / len(loss) ** 0.5,
                    source_perplexity=source_perplexity,
                ),
            )
