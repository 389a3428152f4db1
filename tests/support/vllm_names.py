"""What vLLM should hold after loading a checkpoint: its names, and its fused matrices."""

import re

import numpy as np

FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


def expected_parameters(tensors):
    """From {checkpoint name: decoded array}. A quantized module comes as its `.weight` alone."""
    has_tower = any(name.startswith("model.visual.") for name in tensors)
    expected = {
        _renamed(name, has_tower): np.asarray(value, dtype=np.float32)
        for name, value in tensors.items()
        if not name.startswith("mtp.")
    }
    for fused, parts in FUSIONS.items():
        for name in [name for name in expected if f".{parts[0]}." in name]:
            pieces = [expected.pop(name.replace(f".{parts[0]}.", f".{part}.")) for part in parts]
            expected[name.replace(f".{parts[0]}.", f".{fused}.")] = np.concatenate(pieces)
    for projection, stacked in (("gate_up_proj", "w13_weight"), ("down_proj", "w2_weight")):
        for name in list(expected):
            if found := re.fullmatch(rf"(.*\.experts)\.(0\.{projection}\.weight|{projection})", name):
                layer = found[1]
                if found[2] == projection:  # Stacked already, as transformers holds them.
                    value = expected.pop(name)
                else:
                    count = sum(n.startswith(f"{layer}.") and f".{projection}." in n for n in expected)
                    value = np.stack([expected.pop(f"{layer}.{e}.{projection}.weight") for e in range(count)])
                expected[f"{layer}.routed_experts.{stacked}"] = value
    return expected


def _renamed(name, has_tower):
    name = re.sub(r"(\.[kv]_proj)?(\.[kv]_scale)$", r".attn\2", name)
    if not has_tower:
        return name.replace("model.language_model.", "model.").replace(".router.layer.", ".gate.")
    name = re.sub(r"^lm_head\.", "language_model.lm_head.", name)
    return name.replace("model.language_model.", "language_model.model.").replace("model.visual.", "visual.")
