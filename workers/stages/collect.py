"""Measures how strongly each input column of each matrix is driven by the calibration text."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.architectures.base import TensorSpec
from workers.containers.imatrix import Imatrix, parse_imatrix
from workers.stages.passes import Pass, States, store_states

if TYPE_CHECKING:
    import torch


class Collected(States):
    imatrix: Blob


class StoredImatrix(Value):
    imatrix: Blob


def load_imatrix(source: Ref | Blob, context: Context) -> Imatrix:
    blob = source if isinstance(source, Blob) else context.load(source, StoredImatrix).imatrix
    return parse_imatrix(context.blobs.get(blob), f"Blob {blob.sha256}")


class Collect(Pass):
    stage = "collect"

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Collected]]:
        from workers.devices import assigned_devices

        for output in batch:
            with assigned_devices(context) as (device, *_):
                collected = output._collect(context, device)
            yield output, collected

    def _collect(self, context: Context, device: "torch.device") -> Collected:
        totals: dict[str, torch.Tensor] = {}

        def add_squares(group: list[TensorSpec], inputs: "torch.Tensor") -> None:
            squares = inputs.square().sum(dim=0).double()
            for spec in group:
                totals[spec.gguf] = totals.get(spec.gguf, 0) + squares

        runner, hidden = self.begin(context, device)
        for block in runner.blocks(self.blocks):
            hidden = runner.run(block, hidden, add_squares)
        if self.is_last:
            hidden = runner.final_norm(hidden)
            for window in hidden:
                add_squares([self.architecture.head], window)
        sums = {name: total.float().cpu().numpy()[None] for name, total in totals.items()}
        if spoiled := [name for name, values in sums.items() if not np.isfinite(values).all()]:
            raise InputError(f"The inputs of {spoiled[0]} overflow. The model's weights are damaged.")
        windows, width = hidden.shape[:2]
        imatrix = Imatrix(sums, dict.fromkeys(sums, np.array([windows * width], np.float32)), windows, width)
        return Collected(hidden=store_states(hidden, context), imatrix=context.blobs.put(imatrix.to_gguf()))


class MergeShards(Output):
    """Adds up one range's statistics over all shards, always in the same order."""

    stage = "collect"

    shards: tuple[Ref, ...]

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, StoredImatrix]]:
        for output in batch:
            merged = Imatrix.add([load_imatrix(shard, context) for shard in output.shards])
            yield output, StoredImatrix(imatrix=context.blobs.put(merged.to_gguf()))
