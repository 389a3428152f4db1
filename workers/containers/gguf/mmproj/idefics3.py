"""Idefics3 and SmolVLM: SigLIP on tiles, whose neighbouring patches are joined."""

from collections.abc import Iterator

from pydantic import AliasPath, Field

from workers.containers.gguf.header import Metadata
from workers.containers.gguf.mmproj.siglip import Siglip
from workers.containers.gguf.mmproj.tower import Size, Wanted


class Idefics3(Siglip):
    projector_type = "idefics3"

    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32
    scale_factor: Size = Field(2, validation_alias=AliasPath("outer", "scale_factor"))
    longest_edge: Size = Field(validation_alias=AliasPath("processor", "size", "longest_edge"))
    tile_edge: Size = Field(validation_alias=AliasPath("processor", "max_image_size", "longest_edge"))
    makes_tiles: bool = Field(True, validation_alias=AliasPath("processor", "do_image_splitting"))

    def refusal(self) -> str | None:
        if self.tile_edge != self.image_size:
            return f"its processor cuts tiles of {self.tile_edge} pixels, and llama.cpp of {self.image_size}"
        return super().refusal()

    def settings(self) -> Metadata:
        edge = self.longest_edge if self.makes_tiles else self.image_size
        return super().settings() | {"projector.scale_factor": self.scale_factor, "preproc_image_size": edge}

    def tensors(self) -> Iterator[Wanted]:
        shape = self.text_width, self.hidden_size * self.scale_factor**2
        yield from self.encoder("vision_model")
        yield Wanted("connector.modality_projection.proj.weight", "mm.model.fc.weight", shape, is_matrix=True)
