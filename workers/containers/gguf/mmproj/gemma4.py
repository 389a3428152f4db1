"""Gemma 4's vision encoder: Gemma's own blocks, on a picture of any shape."""

from collections.abc import Iterator
from typing import Literal

from pydantic import AliasPath, Field

from workers.containers.gguf.header import Metadata
from workers.containers.gguf.mmproj.tower import Depth, Gelu, Size, Small, Tower, Wanted

_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_CLIPS = ("input_min", "input_max", "output_min", "output_max")


class Gemma4(Tower):
    projector_type = "gemma4v"
    caveat = (
        "llama.cpp build 9222 normalizes Gemma 4's image embeddings after their projection, not before it, "
        "so their sizes differ from the source's. Use a later build for pictures."
    )

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 16
    num_attention_heads: Size = 12
    head_dim: Size = 64
    rms_norm_eps: Small = 1e-6
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False
    hidden_activation: Gelu = "gelu_pytorch_tanh"
    rope_theta: Literal[100] = Field(100, validation_alias=AliasPath("rope_parameters", "rope_theta"))

    def settings(self) -> Metadata:
        return {
            "image_size": 224,  # It must be stated, and is not used.
            "attention.layer_norm_epsilon": self.rms_norm_eps,
            "projector.scale_factor": self.pooling_kernel_size,
        }

    def _linear(self, source: str, name: str, *shape: int) -> Iterator[Wanted]:
        yield Wanted(f"{source}_proj.linear.weight", f"{name}.weight", shape, is_matrix=True)
        if self.use_clipped_linears:
            yield from (Wanted(f"{source}_proj.{clip}", f"{name}.{clip}", ()) for clip in _CLIPS)

    def tensors(self) -> Iterator[Wanted]:
        width, inner, patches = self.hidden_size, self.intermediate_size, "vision_tower.patch_embedder"
        kernel, table = (width, 3 * self.patch_size**2), (2, self.position_embedding_size, width)
        yield Wanted(f"{patches}.input_proj.weight", "v.patch_embd.weight", kernel, "channels first")
        yield Wanted(f"{patches}.position_embedding_table", "v.position_embd.weight", table)
        for index in range(self.num_hidden_layers):
            source, block = f"vision_tower.encoder.layers.{index}", f"v.blk.{index}"
            for theirs, ours in _NORMS.items():
                yield Wanted(f"{source}.{theirs}.weight", f"{block}.{ours}.weight", (width,))
            for norm in ("q_norm.weight", "k_norm.weight"):
                yield Wanted(f"{source}.self_attn.{norm}", f"{block}.attn_{norm}", (self.head_dim,))
            for part in ("q", "k", "v", "out"):
                yield from self._linear(f"{source}.self_attn.{part[0]}", f"{block}.attn_{part}", width, width)
            for part in ("gate", "up"):
                yield from self._linear(f"{source}.mlp.{part}", f"{block}.ffn_{part}", inner, width)
            yield from self._linear(f"{source}.mlp.down", f"{block}.ffn_down", width, inner)
        if self.standardize:
            yield from (Wanted(f"vision_tower.{n}", f"v.{n}", (width,)) for n in ("std_bias", "std_scale"))
        source, shape = "embed_vision.embedding_projection.weight", (self.text_width, width)
        yield Wanted(source, "mm.input_projection.weight", shape, is_matrix=True)
