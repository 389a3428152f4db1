"""Tiny checkpoints whose quantized tensors are random codes, with the values that those stand for."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 200  # No multiple of 64, so that vLLM pads it.
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_GRANITE = {
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.05,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_SETTINGS = {
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _LOCAL_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
    "mixtral": _LOCAL_EXPERTS,
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 128},
}
_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_TOWERS = {
    "qwen3_5": ("qwen3_5_text", _TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _TOWER),
    "idefics3": ("llama", _SIGLIP),
}
_KEPT = re.compile(r"(lm_head|mlp\.gate|shared_expert_gate)$|visual|vision_model|connector")
# From transformers' names in memory to those in its files.
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_model(kind):
    """`kind` is a model_type. Those in _TOWERS have a vision tower."""
    torch.manual_seed(0)
    if kind in _SETTINGS:
        config = transformers.AutoConfig.for_model(kind, **_SIZES | _SETTINGS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        text_kind, tower = _TOWERS[kind]
        text = _SIZES | _SETTINGS[text_kind] | {"model_type": text_kind, "tie_word_embeddings": False}
        config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(tower))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    config.architectures = [type(model).__name__]
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(1 if name.endswith("norm.weight") else 0, 0.1)
    return model.eval()


def _matrices(parameters):
    """Views of these named parameters, with a module for each projection of each expert."""
    for name, parameter in parameters:
        stem, _, leaf = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, parameter
            continue
        projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for number, expert in enumerate(parameter):
            for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
                yield f"{stem}.{number}.{projection}.weight", part


def _words(nibbles):
    return (nibbles.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def _random_codes(scheme, rows, columns, group):
    """Return the tensors of one module, and the matrix that they decode to."""
    codes = torch.randint(16, (rows, columns))
    if scheme == "FP8_DYNAMIC":
        weight, scale = torch.randn(rows, columns).to(torch.float8_e4m3fn), torch.rand(rows, 1) / 5
        return {"weight": weight, "weight_scale": scale}, weight.float() * scale
    if scheme in ("W4A16", "W4A16_ASYM"):
        scale = torch.randn(rows, columns // group) / 50  # Half are negative.
        tensors = {"weight_packed": _words(codes), "weight_scale": scale}
        zeros = torch.full(scale.shape, 8)
        if scheme == "W4A16_ASYM":
            zeros = torch.randint(16, scale.shape)
            tensors["weight_zero_point"] = _words(zeros.T).T
        values = (codes - zeros.repeat_interleave(group, 1)) * scale.repeat_interleave(group, 1)
        return tensors | {"weight_shape": torch.tensor([rows, columns])}, values
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    scale = (1 + 200 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn)
    values = _E2M1[codes] * scale.float().repeat_interleave(16, 1) / 4096
    if scheme == "W4A16_NVFP4":
        return {"weight": packed, "weight_scale": scale, "weight_scale_2": torch.tensor(1 / 4096)}, values
    tensors = {"weight_packed": packed, "weight_scale": scale, "weight_global_scale": torch.tensor([4096.0])}
    return tensors | ({"input_global_scale": torch.tensor([100.0])} if scheme == "NVFP4" else {}), values


def _quantization_config(scheme, group, ignore, also):
    if scheme == "W4A16_NVFP4":
        return {"quant_method": "modelopt", "quant_algo": scheme, "group_size": 16, "ignore": ignore}
    int4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    per_token = _FP8 | {"strategy": "token", "dynamic": True}
    layout, weights, activations = {
        "W4A16": ("pack-quantized", int4 | {"symmetric": True}, None),
        "W4A16_ASYM": ("pack-quantized", int4 | {"symmetric": False}, None),
        "NVFP4A16": ("nvfp4-pack-quantized", _FP4, None),
        "NVFP4": ("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"}),
        "FP8_DYNAMIC": ("float-quantized", _FP8 | {"strategy": "channel"}, per_token),
    }[scheme]
    rule = {
        "targets": ["Linear", *also],
        "format": layout,
        "weights": weights,
        "input_activations": activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "ignore": ignore,
        "config_groups": {"group_0": rule},
    }


def write_checkpoint(folder, kind, scheme=None, group=64, also=(), kept=()):
    """Return transformers' model with the decoded weights, and those weights by checkpoint name.

    `also` names modules to quantize besides the usual ones, and `kept` the endings of ones to leave alone.
    """
    model = random_model(kind)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    ignore = [name for name in linears if _KEPT.search(name) or name.endswith(kept)]
    ignore += [name for name, _ in model.named_modules() if name.endswith("mlp.gate")]
    linears, ignore = [*linears, *also], [name for name in ignore if name not in also]
    tensors, decoded = {}, {}
    for name, parameter in _matrices(model.named_parameters()):
        module = name.removesuffix(".weight")
        if scheme and (module in linears or ".experts." in name) and module not in ignore:
            parts, values = _random_codes(scheme, *parameter.shape, group)
            parameter.copy_(values)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        else:
            tensors[name] = parameter
        decoded[name] = parameter.numpy()
    if kind == "mixtral":
        tensors = {".".join(_MIXTRAL_NAMES.get(p, p) for p in n.split(".")): t for n, t in tensors.items()}
    config = model.config.to_dict()
    if scheme:
        config["quantization_config"] = _quantization_config(scheme, group, ignore, also)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return model, decoded


def model_holding(folder, decoded):
    """transformers' model for the folder's config, with these weights by checkpoint name."""
    config = transformers.AutoConfig.from_pretrained(folder)
    decoded = {name.replace(".router.layer.", ".router."): each for name, each in decoded.items()}
    has_tower = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32).requires_grad_(False)
    for name, parameter in model.named_parameters():
        for part_name, part in [(name, parameter)] if name in decoded else _matrices([(name, parameter)]):
            part.copy_(torch.tensor(decoded[part_name]))
    return model.eval()


def kl_from(model, tokens, logits):
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return (expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1).mean().item()
