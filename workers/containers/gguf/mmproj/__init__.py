"""The vision towers that become an mmproj file, by the `model_type` of the outer config."""

from workers.containers.gguf.mmproj.gemma3 import Gemma3
from workers.containers.gguf.mmproj.gemma4 import Gemma4
from workers.containers.gguf.mmproj.idefics3 import Idefics3
from workers.containers.gguf.mmproj.qwen3_vl import Qwen3Vl, Qwen35
from workers.containers.gguf.mmproj.tower import Tower

TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3Vl,
}
