"""Measures how strongly each input column of each matrix is driven by the calibration text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from safetensors import numpy as safetensors

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.architectures.specs import Role, TensorSpec, gguf_stacks
from workers.containers.gguf.imatrix import Imatrix, parse_imatrix
from workers.stages.passes import Pass, States, store_states

if TYPE_CHECKING:
    import torch


class StoredImatrix(Value):
    """Columns are in GGUF's order."""

    imatrix: Blob
    peaks: Blob  # Under the imatrix's names and shapes: each column's largest magnitude.


class Collected(States, StoredImatrix):
    pass


class Merged(StoredImatrix):
    routed: list[int]  # The tokens that each expert saw.


def load_imatrix(source: Ref | Blob, context: Context) -> Imatrix:
    blob = source if isinstance(source, Blob) else context.load(source, StoredImatrix).imatrix
    return parse_imatrix(context.blobs.get(blob), f"Blob {blob.sha256}")


def load_peaks(source: Ref, context: Context) -> dict[str, np.ndarray]:
    return safetensors.load(context.blobs.get(context.load(source, StoredImatrix).peaks))


class BlockInputs(Value):
    """The hidden states that enter each block of a range, and after the last range, the head."""

    windows: int
    blocks: dict[int, Blob]
    mixtures: dict[int, Blob]  # What enters each block's mixture of experts.
    head: Blob | None

    def of(self, block: int | None, *, mixture: bool = False) -> Blob:
        blob = self.head if block is None else (self.mixtures if mixture else self.blocks)[block]
        assert blob is not None
        return blob


class _Totals:
    """Sums over the tokens that reach each matrix. They stay on the device until the end."""

    def __init__(self) -> None:
        self._squares: dict[str, torch.Tensor] = {}
        self._peaks: dict[str, torch.Tensor] = {}
        self._counts: Counter[str] = Counter()

    def add(self, group: list[TensorSpec], inputs: "torch.Tensor") -> None:
        squares, peaks = inputs.square().sum(dim=0).double(), inputs.abs().amax(dim=0)
        for name in (spec.name for spec in group):
            self._squares[name] = self._squares.get(name, 0) + squares
            self._peaks[name] = peaks.maximum(self._peaks.get(name, peaks))
            self._counts[name] += len(inputs)

    def _stacked(self, found: dict[str, "torch.Tensor"], stack: list[TensorSpec]) -> np.ndarray:
        zeros, shuffle = np.zeros(stack[0].shape[-1], np.float32), stack[0].shuffle
        rows = np.stack([found[s.name].float().cpu().numpy() if s.name in found else zeros for s in stack])
        if not np.isfinite(rows).all():
            raise InputError(f"The inputs of {stack[0].gguf} overflow. The model's weights are damaged.")
        return shuffle.to_gguf(rows) if shuffle else rows

    def store(self, specs: list[TensorSpec], windows: int, width: int, context: Context) -> dict[str, Blob]:
        stacks = gguf_stacks(specs)
        sums, peaks = (
            {name: self._stacked(found, stack) for name, stack in stacks.items()}
            for found in (self._squares, self._peaks)
        )
        counts = {
            name: np.array([self._counts[spec.name] for spec in stack], np.float32)
            for name, stack in stacks.items()
        }
        return {
            "imatrix": context.blobs.put(Imatrix(sums, counts, windows, width).to_gguf()),
            "peaks": context.blobs.put(safetensors.save(peaks)),
        }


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
        import torch

        totals, blocks, mixtures = _Totals(), {}, {}
        runner, hidden = self.begin(context, device)
        for block in runner.blocks(self.blocks):
            if keep_inputs:
                blocks[block] = store_states(hidden, context)
            routed: list[torch.Tensor] = []
            with runner.watching(block, totals.add), runner.watching_mixture(block, routed.append):
                hidden = runner.run(block, hidden)
            if keep_inputs and routed:
                mixtures[block] = store_states(torch.stack(routed), context)
        specs = [spec for block in self.blocks for spec in self.architecture.tensors_of_block(block)]
        specs = [spec for spec in specs if spec.role == Role.MATRIX]
        if self.is_last:
            hidden = runner.final_norm(hidden)
            specs.append(self.architecture.head)
            for window in hidden:
                totals.add(specs[-1:], window)
        windows, width = hidden.shape[:2]
        collected = Collected(
            **totals.store(specs, windows, width, context), hidden=store_states(hidden, context)
        )
        head = collected.hidden if self.is_last else None
        return collected, BlockInputs(windows=windows, blocks=blocks, mixtures=mixtures, head=head)


class MergeShards(Output):
    """Adds up one range's statistics over all shards, always in the same order."""

    stage = "collect"

    shards: tuple[Ref, ...]

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Merged]]:
        for output in batch:
            merged = Imatrix.add([load_imatrix(shard, context) for shard in output.shards])
            peaks = load_peaks(output.shards[0], context)
            for shard in output.shards[1:]:
                peaks = {
                    name: np.maximum(peaks[name], more) for name, more in load_peaks(shard, context).items()
                }
            routed = [
                int(n) for name, counts in merged.counts.items() if "ffn_up_exps" in name for n in counts
            ]
            put = context.blobs.put
            yield (
                output,
                Merged(imatrix=put(merged.to_gguf()), peaks=put(safetensors.save(peaks)), routed=routed),
            )
