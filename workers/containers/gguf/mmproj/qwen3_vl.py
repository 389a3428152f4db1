"""Qwen3-VL, whose tower also feeds the language model's first blocks, and Qwen3.5, whose does not."""

from collections.abc import Iterator
from math import isqrt
from typing import Literal

from gguf import GGUFValueType
from pydantic import AliasPath, Field

from workers.containers.gguf.header import Metadata, Typed
from workers.containers.gguf.mmproj.tower import Depth, Gelu, Size, Tower, Wanted, layer_norm, linear


class Qwen35(Tower):
    projector_type = "qwen3vl_merger"

    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: Depth = Field(27, validation_alias="depth")
    num_attention_heads: Size = Field(16, validation_alias="num_heads")
    num_position_embeddings: Size = 2304
    hidden_act: Gelu = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    spatial_merge_size: Literal[2] = 2
    temporal_patch_size: Literal[2] = 2
    rope_theta: Literal[10_000] = Field(10_000, validation_alias=AliasPath("rope_parameters", "rope_theta"))

    @property
    def deepstack(self) -> tuple[int, ...]:
        return ()

    def settings(self) -> Metadata:
        taps = [index in self.deepstack for index in range(self.num_hidden_layers)]
        return {
            "image_size": isqrt(self.num_position_embeddings) * self.patch_size,
            "attention.layer_norm_epsilon": 1e-6,
            "spatial_merge_size": self.spatial_merge_size,
            "is_deepstack_layers": Typed(GGUFValueType.BOOL, taps),
        }

    def _merger(self, source: str, first: str, second: str) -> Iterator[Wanted]:
        joined = 4 * self.hidden_size
        yield from linear(f"{source}.linear_fc1", first, joined, joined)
        yield from linear(f"{source}.linear_fc2", second, self.text_width, joined)

    def tensors(self) -> Iterator[Wanted]:
        width, inner, patches = self.hidden_size, self.intermediate_size, "visual.patch_embed.proj"
        kernel = width, 3, 2, self.patch_size, self.patch_size
        yield Wanted(f"{patches}.weight", "v.patch_embd.weight", kernel, "first frame")
        yield Wanted(f"{patches}.weight", "v.patch_embd.weight.1", kernel, "second frame")
        yield Wanted(f"{patches}.bias", "v.patch_embd.bias", (width,))
        yield Wanted(
            "visual.pos_embed.weight", "v.position_embd.weight", (self.num_position_embeddings, width)
        )
        for index in range(self.num_hidden_layers):
            source, block = f"visual.blocks.{index}", f"v.blk.{index}"
            for number in (1, 2):
                yield from layer_norm(f"{source}.norm{number}", f"{block}.ln{number}", width)
            yield from linear(f"{source}.attn.qkv", f"{block}.attn_qkv", 3 * width, width)
            yield from linear(f"{source}.attn.proj", f"{block}.attn_out", width, width)
            yield from linear(f"{source}.mlp.linear_fc1", f"{block}.ffn_up", inner, width)
            yield from linear(f"{source}.mlp.linear_fc2", f"{block}.ffn_down", width, inner)
        for number, index in enumerate(self.deepstack):
            source, merger = f"visual.deepstack_merger_list.{number}", f"v.deepstack.{index}"
            yield from layer_norm(f"{source}.norm", f"{merger}.norm", 4 * width)
            yield from self._merger(source, f"{merger}.fc1", f"{merger}.fc2")
        yield from layer_norm("visual.merger.norm", "v.post_ln", width)
        yield from self._merger("visual.merger", "mm.0", "mm.2")


class Qwen3Vl(Qwen35):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    @property
    def deepstack(self) -> tuple[int, ...]:
        return self.deepstack_visual_indexes

    def refusal(self) -> str | None:
        is_sound = all(0 <= index < self.num_hidden_layers for index in self.deepstack)
        is_sound &= len(set(self.deepstack)) == len(self.deepstack)
        return None if is_sound else "deepstack_visual_indexes must name blocks of the tower, each once"
