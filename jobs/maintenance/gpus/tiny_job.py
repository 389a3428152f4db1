"""A job that needs no download: a random Llama, made-up text, and a variant in each container."""

import json
import random
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from jobs.recipes.files import load_recipe
from jobs.recipes.recipe import Recipe

_WIDTH, _VOCABULARY, _BLOCKS = 256, 320, 2
_END = "<|end|>"
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": _BLOCKS,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def _text(seed: int) -> str:
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(1000))


def _weights() -> dict[str, torch.Tensor]:
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (_WIDTH,)}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (_VOCABULARY, _WIDTH))
    matrices = [*(f"self_attn.{n}_proj" for n in "qkvo"), *(f"mlp.{n}_proj" for n in ("gate", "up", "down"))]
    for block in (f"model.layers.{number}" for number in range(_BLOCKS)):
        shapes |= {f"{block}.{name}": (_WIDTH, _WIDTH) for name in matrices}
        shapes |= {f"{block}.{name}_layernorm": (_WIDTH,) for name in ("input", "post_attention")}
    seeded = torch.Generator().manual_seed(0)
    return {
        f"{name}.weight": torch.normal(float(len(shape) == 1), 0.06, shape, generator=seeded).bfloat16()
        for name, shape in shapes.items()
    }


def _tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_text(0)], trainer)
    return tokenizer


def write_tiny_job(folder: Path) -> Recipe:
    (model := folder / "tiny").mkdir()
    save_file(_weights(), model / "model.safetensors")
    _tokenizer().save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
    (model / "config.json").write_text(json.dumps(_CONFIG))
    (calibration := folder / "calibration.txt").write_text(_text(1))
    (evaluation := folder / "evaluation.txt").write_text(_text(2))
    return load_recipe(
        model=str(model),
        variants=["Q4_K_M", "W4A16"],
        method="gptq",
        calibration=str(calibration),
        eval_text=str(evaluation),
        calibration_tokens=2048,
        eval_tokens=2048,
        window_tokens=256,
        gates={"skip": ["runtime"]},
    )
