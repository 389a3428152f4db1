"""SigLIP, the encoder that Gemma 3 and Idefics3 share."""

from collections.abc import Iterator
from typing import Literal

from workers.containers.gguf.header import Metadata
from workers.containers.gguf.mmproj.tower import Depth, Gelu, Size, Small, Tower, Wanted, layer_norm, linear


class Siglip(Tower):
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    image_size: Size = 224
    layer_norm_eps: Small = 1e-6
    hidden_act: Gelu = "gelu_pytorch_tanh"
    num_channels: Literal[3] = 3

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    def refusal(self) -> str | None:
        is_square = self.intermediate_size == self.hidden_size
        return "llama.cpp swaps the two matrices of an FFN if they are square" if is_square else None

    def settings(self) -> Metadata:
        return {"image_size": self.image_size, "attention.layer_norm_epsilon": self.layer_norm_eps}

    def encoder(self, prefix: str) -> Iterator[Wanted]:
        width, inner, patch = self.hidden_size, self.intermediate_size, self.patch_size
        patches, positions = f"{prefix}.embeddings.patch_embedding", f"{prefix}.embeddings.position_embedding"
        yield Wanted(f"{patches}.weight", "v.patch_embd.weight", (width, 3, patch, patch))
        yield Wanted(f"{patches}.bias", "v.patch_embd.bias", (width,))
        yield Wanted(f"{positions}.weight", "v.position_embd.weight", (self.patches_per_side**2, width))
        for index in range(self.num_hidden_layers):
            source, block = f"{prefix}.encoder.layers.{index}", f"v.blk.{index}"
            for number in (1, 2):
                yield from layer_norm(f"{source}.layer_norm{number}", f"{block}.ln{number}", width)
            for part in ("q", "k", "v", "out"):
                yield from linear(f"{source}.self_attn.{part}_proj", f"{block}.attn_{part}", width, width)
            yield from linear(f"{source}.mlp.fc1", f"{block}.ffn_up", inner, width)
            yield from linear(f"{source}.mlp.fc2", f"{block}.ffn_down", width, inner)
        yield from layer_norm(f"{prefix}.post_layernorm", "v.post_ln", width)
