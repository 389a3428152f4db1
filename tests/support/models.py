"""Tiny random models with real tokenizers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.sizes import SETTINGS
from tests.support.vocabularies import VOCABULARY, write_tokenizer
from workers.containers.safetensors.header import pack_safetensors_header

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}


def _spread(name, parameter, architecture):
    """The mean and deviation of a parameter."""
    if name.endswith(("A_log", "dt_bias")):
        return -1, 0.5
    if parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar", ".D")):
        adds_one = architecture.startswith(("qwen3_5", "qwen3_next", "gemma3")) and "linear_attn" not in name
        return 0 if adds_one else 1, 0.2
    return 0, 0.4 if name.endswith(("conv1d.weight", "conv.conv.weight", "sinks")) else 0.08


def make_model(
    folder,
    architecture="llama",
    tokenizer="smollm",
    bos=False,
    seed=0,
    shard_size="1GB",
    tower=False,
    **settings,
):
    """Weights are large and norms uneven, so that every transform changes the logits."""
    sizes = {
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
    }
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(
        architecture, **sizes | SETTINGS[architecture] | ids | settings
    )
    torch.manual_seed(seed)
    if tower:
        markers = {
            f"{kind}_token_id": 636 + i
            for i, kind in enumerate(["image", "video", "vision_start", "vision_end"])
        }
        taps = [0] if "_vl" in architecture else []
        parts = {
            "text_config": config.to_dict(),
            "vision_config": TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": taps},
        }
        config = transformers.AutoConfig.for_model(architecture.removesuffix("_text"), **parts | markers)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(*_spread(name, parameter, architecture))
        for name, buffer in model.named_buffers():
            if name.endswith(("bias", "scalar")) and buffer.ndim == 1:
                buffer.normal_(*_spread(name, buffer, architecture))
    transformers.logging.disable_progress_bar()
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder, tokenizer, bos)
    if tower:
        processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def add_mtp(folder):
    """A copy of the last block, as Qwen3.5's layer for multi-token prediction."""

    def add(weights):
        last = {
            name.partition("layers.1.")[2]: tensor for name, tensor in weights.items() if "layers.1." in name
        }
        weights |= {f"mtp.layers.0.{name}": tensor.clone() for name, tensor in last.items()}
        norm = last["input_layernorm.weight"]
        weights["mtp.fc.weight"] = (torch.randn(len(norm), 2 * len(norm)) / 20).to(norm)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{name}.weight"] = norm.clone()

    edit_weights(folder, add)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def hollow_model(folder, config, tokenizer="smollm"):
    """A model of any size, for planning. Its weights file is sparse, and only the header says anything."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, tokenizer)
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**config)
        kind = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_config(settings)
    held = {name: tensor for name, tensor in model.state_dict().items() if ".visual." not in name}
    table = [(name, "BF16", tuple(tensor.shape)) for name, tensor in held.items()]
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(pack_safetensors_header(table)) + sum(2 * t.numel() for t in held.values()))
    return folder
