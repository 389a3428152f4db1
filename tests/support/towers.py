"""Tiny random models that see, and their image embeddings by transformers and by llama.cpp."""

import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support import mtmd
from tests.support.models import _spread
from tests.support.sizes import DELTA_NET, DENSE, EXPERTS
from tests.support.vocabularies import VOCABULARY, write_tokenizer

_TEXT = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_TEXT |= {"max_position_embeddings": 1024, "pad_token_id": None, "bos_token_id": None, "eos_token_id": 1}
# Each channel has its own, so that their order shows.
_LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
_VISION = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
_BLOCKS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _VISION | _BLOCKS | {"image_size": 32, "layer_norm_eps": 1e-2}
_QWEN = _VISION | {"depth": 3, "num_heads": 2, "out_hidden_size": 256, "num_position_embeddings": 64}
_SECTIONS = {"head_dim": 64, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
_WINDOWS = {"head_dim": 64, "sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"]}


@dataclass(frozen=True)
class Seeing:
    tokenizer: str
    text: dict
    vision: dict
    processor_class: str
    processor: dict
    outer: dict = field(default_factory=dict)
    picture_size: tuple[int, int] = (32, 32)  # One that neither side resizes.


_QWEN35 = Seeing(
    "qwen3-vl",
    DENSE | DELTA_NET,
    _QWEN,
    "Qwen2VLImageProcessorPil",
    _LEVELS | {"patch_size": 4, "do_resize": False},
)
_QWEN3_VL = replace(
    _QWEN35,
    text=DENSE | _SECTIONS | {"num_hidden_layers": 3},  # llama.cpp cannot feed the last block.
    vision=_QWEN | {"deepstack_visual_indexes": [0, 2]},
)
_IDEFICS3 = Seeing(
    "smolvlm",
    DENSE | {"model_type": "llama"},
    _SIGLIP,
    "Idefics3ImageProcessorPil",
    _LEVELS | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}},
    {"scale_factor": 4, "pad_token_id": None},
)
SEEING = {
    "gemma3": Seeing(
        "gemma3",
        DENSE | _WINDOWS,
        _SIGLIP | {"vision_use_head": False},
        "Gemma3ImageProcessorPil",
        _LEVELS | {"size": {"height": 32, "width": 32}},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": Seeing(
        "gemma4",
        DENSE | _WINDOWS | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
        _VISION
        | _BLOCKS
        | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 128}
        | {"pooling_kernel_size": 2, "use_clipped_linears": True, "standardize": True},
        "Gemma4ImageProcessorPil",
        {"patch_size": 4, "pooling_kernel_size": 2},
        picture_size=(112, 160),
    ),
    "idefics3": _IDEFICS3,
    "smolvlm": replace(_IDEFICS3, processor_class="SmolVLMImageProcessorPil"),
    "qwen3_5": _QWEN35,
    "qwen3_5_moe": replace(_QWEN35, text=DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 256}),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": replace(_QWEN3_VL, text=_QWEN3_VL.text | EXPERTS),
}


def _processor(model_type):
    return getattr(transformers, SEEING[model_type].processor_class)(**SEEING[model_type].processor)


def make_seeing_model(folder, model_type):
    kind = SEEING[model_type]
    parts = {"text_config": _TEXT | kind.text, "vision_config": dict(kind.vision)}
    config = transformers.AutoConfig.for_model(model_type, **parts | kind.outer)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("_min", "_max")):  # Tight enough to clip.
                # Matrices that read one input share its bounds. Build 9222 needs that, as it clips in place.
                high = 1.5 if ".input_" in name else 1 + torch.rand(())
                tensor.fill_(-high if name.endswith("_min") else high)
            else:
                tensor.normal_(*_spread(name, tensor, model_type if "language_model" in name else ""))
    transformers.logging.disable_progress_bar()
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, kind.tokenizer)
    processor = _processor(model_type)
    if model_type == "gemma4":  # As transformers saves a whole processor now.
        settings = {"image_processor": json.loads(processor.to_json_string())}
        (folder / "processor_config.json").write_text(json.dumps(settings))
    else:
        processor.save_pretrained(folder)
    return folder


def noise_for(model_type):
    return np.random.default_rng(0).integers(0, 256, (*SEEING[model_type].picture_size, 3), np.uint8)


@torch.no_grad()
def embeddings_by_transformers(folder, model_type):
    """[tokens, width], with the features for deeper blocks after the main ones."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = _processor(model_type)(noise_for(model_type), return_tensors="pt")
    names = ("pixel_values", "image_grid_thw", "image_position_ids")
    found = model.model.get_image_features(**{name: inputs[name] for name in names if name in inputs})
    layers = [found.pooler_output, *(found.get("deepstack_features") or ())]
    return torch.cat([layer[0] for layer in layers], dim=-1).numpy()


def embeddings_by_llama_cpp(programs, model, picture, projector, scratch):
    """Flat, with every tile's in turn."""
    np.save(scratch / "picture.npy", picture)
    command = [sys.executable, mtmd.__file__, programs, model, projector, scratch / "picture.npy"]
    done = subprocess.run(
        [*command, scratch / "embeddings"], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return np.fromfile(Path(scratch, "embeddings"), np.float32)
