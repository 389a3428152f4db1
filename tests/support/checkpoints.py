"""Our decode of a safetensors folder, and small synthetic checkpoints."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

from cluster.blobs import Blob, Span
from workers.containers.safetensors.header import read_safetensors_header
from workers.containers.safetensors.packed import INPUT_PARTS, WEIGHT_PARTS, packed_parts, unpack
from workers.tensors import StoredTensor


def folder_of(variant):
    return Path(variant.files[0]).parent


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_in(folder):
    """As the safetensors library reads them."""
    return {
        name: tensor
        for file in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(file).items()
    }


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def decoded(folder, prefix=""):
    """Float32 arrays, with each quantized module as its `.weight`."""
    contents, tensors = {}, {}
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        for entry in read_safetensors_header(
            lambda at, n, data=data: data[at : at + n], len(data), file.name
        ):
            blob = Blob.of(content := data[entry.offset : entry.offset + entry.size])
            span = Span(blob, 0, blob.size, blob.sha256)
            contents[span], tensors[entry.name] = (
                content,
                StoredTensor(type=entry.type, shape=entry.shape, pieces=[span]),
            )
    context = SimpleNamespace(blobs=SimpleNamespace(get=contents.get), threads=1)
    names = {name.replace("weight_packed", "weight") for name in tensors}
    return {
        name: unpack(parts, context).numpy()
        if (parts := packed_parts(tensors, name))
        else tensors[name].read(context)
        for name in names
        if name.startswith(prefix) and not name.endswith((*WEIGHT_PARTS[1:], *INPUT_PARTS))
    }


def load_gguf(gguf, safetensors):
    """transformers' own reading of a GGUF variant, under the config of a safetensors one."""
    config, file = transformers.AutoConfig.from_pretrained(folder_of(safetensors)), Path(gguf.files[0])
    del config.quantization_config
    return transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, config=config, dtype=torch.float32
    )


def omni_model(folder):
    """An architecture that transformers does not know, with two towers, a projector and MTP."""
    text = "model.language_model"
    matrices = [
        *(
            f"{text}.layers.0.{name}"
            for name in ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "mlp.gate")
        ),
        *(f"{text}.layers.1.self_attn.{name}_proj" for name in "qkvo"),
        *(f"{text}.layers.10.mlp.{name}_proj" for name in ("gate", "up", "down")),
        *(f"{text}.embed_tokens", "lm_head", "mtp.fc", "mtp.layers.0.mlp.up_proj"),
        *("model.visual.blocks.0.attn.qkv", "audio_tower.layers.0.fc1", "audio_projector.linear_1", "mlp1.1"),
    ]
    shapes = {f"{name}.weight": (128, 128) for name in matrices} | {
        f"{text}.layers.0.mlp.experts.gate_up_proj": (2, 128, 128),
        f"{text}.layers.0.mlp.experts.down_proj": (2, 128, 64),
        f"{text}.norm.weight": (128,),
        "model.visual.patch_embed.proj.weight": (8, 3, 2, 4, 4),
        "audio_tower.gain": (),
    }
    torch.manual_seed(0)
    weights = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    weights |= {"audio_tower.positions": torch.arange(5), "audio_tower.nothing": torch.zeros(0)}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "omni",
        "architectures": ["OmniForConditionalGeneration"],
        "vision_config": {"depth": 1},
        "auto_map": {},
    }
    (folder / "config.json").write_text(json.dumps(config | {"text_config": {"model_type": "qwen3_5_text"}}))
    for name in ("preprocessor_config.json", "tokenizer.json", "LICENSE", "configuration_omni.py"):
        (folder / name).write_text("{}")
    return folder
