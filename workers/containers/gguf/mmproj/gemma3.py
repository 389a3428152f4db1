"""Gemma 3: SigLIP, pooled to a fixed number of tokens."""

from collections.abc import Iterator
from math import isqrt

from pydantic import AliasPath, Field

from workers.containers.gguf.header import Metadata
from workers.containers.gguf.mmproj.siglip import Siglip
from workers.containers.gguf.mmproj.tower import Size, Wanted


class Gemma3(Siglip):
    projector_type = "gemma3"

    hidden_size: Size = 768
    num_attention_heads: Size = 12
    tokens: Size = Field(256, validation_alias=AliasPath("outer", "mm_tokens_per_image"))

    def settings(self) -> Metadata:
        return super().settings() | {"projector.scale_factor": self.patches_per_side // isqrt(self.tokens)}

    def tensors(self) -> Iterator[Wanted]:
        width, source = self.hidden_size, "multi_modal_projector.mm"
        yield from self.encoder("vision_tower")
        yield Wanted(f"{source}_soft_emb_norm.weight", "mm.soft_emb_norm.weight", (width,), "plus one")
        # llama.cpp transposes this itself, so it is not one of the matrices.
        yield Wanted(
            f"{source}_input_projection_weight", "mm.input_projection.weight", (width, self.text_width)
        )
