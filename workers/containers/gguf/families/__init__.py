"""The families that we write as GGUF, by the `model_type` of their language model."""

from workers.containers.gguf.families.base import Family
from workers.containers.gguf.families.deepseek import DeepSeek
from workers.containers.gguf.families.gemma3 import Gemma3
from workers.containers.gguf.families.gemma4 import Gemma4
from workers.containers.gguf.families.glm4_moe import Glm4Moe
from workers.containers.gguf.families.gpt2 import Gpt2
from workers.containers.gguf.families.gpt_oss import GptOss
from workers.containers.gguf.families.granite import Granite, GraniteMoe
from workers.containers.gguf.families.granite_hybrid import GraniteHybrid
from workers.containers.gguf.families.lfm2 import Lfm2, Lfm2Moe
from workers.containers.gguf.families.llama import Llama
from workers.containers.gguf.families.minimax_m2 import MiniMaxM2
from workers.containers.gguf.families.mistral import Ministral3, Mixtral
from workers.containers.gguf.families.nemotron_h import NemotronH
from workers.containers.gguf.families.olmo2 import Olmo2, Olmo3
from workers.containers.gguf.families.phi3 import Phi3
from workers.containers.gguf.families.qwen import Qwen2, Qwen3, Qwen3Moe
from workers.containers.gguf.families.qwen3_next import Qwen3Next
from workers.containers.gguf.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from workers.containers.gguf.families.qwen35 import Qwen35, Qwen35Moe
from workers.containers.gguf.families.smollm3 import SmolLm3

# We can run a GGUF of these too. Where two share a name in GGUF, it is read as the first.
READ_BACK: dict[str, type[Family]] = {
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
FAMILIES: dict[str, type[Family]] = READ_BACK | {
    "deepseek_v3": DeepSeek,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": DeepSeek,
    "gpt_oss": GptOss,
    "granitemoehybrid": GraniteHybrid,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "minimax_m2": MiniMaxM2,
    "ministral3": Ministral3,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "phi3": Phi3,
    "qwen3_next": Qwen3Next,
    "qwen3_vl_text": Qwen3Vl,
    "qwen3_vl_moe_text": Qwen3VlMoe,
}
