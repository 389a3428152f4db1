"""Measures how strongly each input column of each matrix is driven by the calibration text."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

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


class BlockInputs(Value):
    """The hidden states that enter each block of a range, and after the last range, the head."""

    windows: int
    blocks: dict[int, Blob]
    head: Blob | None

    def of(self, block: int | None) -> Blob:
        blob = self.head if block is None else self.blocks[block]
        assert blob is not None
        return blob


class Collect(Pass):
    """What a pass keeps is two outputs, so that asking for the inputs later changes no key of the sums."""

    stage = "collect"

    keeps: Literal["sums", "inputs"] = "sums"

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Collected | BlockInputs]]:
        from workers.devices import assigned_devices

        # A task's outputs are all of one pass.
        with assigned_devices(context) as (device, *_):
            collected, inputs = batch[0]._collect(
                context, device, any(out.keeps == "inputs" for out in batch)
            )
        for output in batch:
            yield output, collected if output.keeps == "sums" else inputs

    def _collect(
        self, context: Context, device: "torch.device", keep_inputs: bool
    ) -> tuple[Collected, BlockInputs]:
        totals: dict[str, torch.Tensor] = {}
        kept = {}

        def add_squares(group: list[TensorSpec], inputs: "torch.Tensor") -> None:
            squares = inputs.square().sum(dim=0).double()
            for spec in group:
                totals[spec.gguf] = totals.get(spec.gguf, 0) + squares

        runner, hidden = self.begin(context, device)
        for block in runner.blocks(self.blocks):
            if keep_inputs:
                kept[block] = store_states(hidden, context)
            with runner.watching(block, add_squares):
                hidden = runner.run(block, hidden)
        if self.is_last:
            hidden = runner.final_norm(hidden)
            for window in hidden:
                add_squares([self.architecture.head], window)
        sums = {name: total.float().cpu().numpy()[None] for name, total in totals.items()}
        if spoiled := [name for name, values in sums.items() if not np.isfinite(values).all()]:
            raise InputError(f"The inputs of {spoiled[0]} overflow. The model's weights are damaged.")
        windows, width = hidden.shape[:2]
        imatrix = Imatrix(sums, dict.fromkeys(sums, np.array([windows * width], np.float32)), windows, width)
        collected = Collected(
            hidden=store_states(hidden, context), imatrix=context.blobs.put(imatrix.to_gguf())
        )
        return collected, BlockInputs(
            windows=windows, blocks=kept, head=collected.hidden if self.is_last else None
        )


class MergeShards(Output):
    """Adds up one range's statistics over all shards, always in the same order."""

    stage = "collect"

    shards: tuple[Ref, ...]

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, StoredImatrix]]:
        for output in batch:
            merged = Imatrix.add([load_imatrix(shard, context) for shard in output.shards])
            yield output, StoredImatrix(imatrix=context.blobs.put(merged.to_gguf()))
