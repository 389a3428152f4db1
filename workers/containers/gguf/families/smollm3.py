"""SmolLM3: Llama in which every fourth block has no rope."""

from workers.containers.gguf.families.base import FEED_FORWARD
from workers.containers.gguf.families.llama import Llama


class SmolLm3(Llama):
    name = "smollm3"

    def refusal(self) -> str | None:
        has_rope = [(block + 1) % 4 > 0 for block in range(self.config.num_hidden_layers)]
        if self.config.no_rope_layers[: len(has_rope)] != has_rope:
            return "exactly every fourth block must be without rope"
        return super().refusal()

    def unscaled_stems(self) -> tuple[str, ...]:
        return FEED_FORWARD
