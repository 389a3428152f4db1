"""The families that we write as GGUF, by the `model_type` of their language model."""

from workers.containers.gguf.families.base import Family
from workers.containers.gguf.families.gpt2 import Gpt2
from workers.containers.gguf.families.granite import Granite
from workers.containers.gguf.families.granite_moe import GraniteMoe
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.families.olmo2 import Olmo2, Olmo3
from workers.containers.gguf.families.qwen import Qwen2, Qwen3, Qwen3Moe
from workers.containers.gguf.families.qwen35 import Qwen35, Qwen35Moe
from workers.containers.gguf.families.smollm3 import SmolLm3

# Where two share a name in GGUF, a GGUF source is read as the first.
FAMILIES: dict[str, type[Family]] = {
    "gpt2": Gpt2,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Llama,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "smollm3": SmolLm3,
}
