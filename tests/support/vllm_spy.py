"""The source of a vLLM plugin that saves what the loader check loaded, in the checkpoint's folder."""

import numpy as np
from quantfleet_vllm_loader import loading
from quantfleet_vllm_loader.weights import decode_matrix, integer_bits
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

predict = loading._predict


def parameters_of(model):
    """Call before kernels repack anything. A quantized matrix is named as it would be unquantized."""
    found = {}
    seen = set()
    for path, layer in model.named_modules():
        own = {name: value for name, value in layer.named_parameters(recurse=False) if id(value) not in seen}
        seen.update(map(id, own.values()))
        if isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod):
            own = {name: own[name] for name in ("k_scale", "v_scale") if layer.kv_cache_dtype != "auto"}
        values = {name: value.data for name, value in own.items()}
        for matrix in ("", "w13_", "w2_"):
            if f"{matrix}weight_scale" in values:
                names = [name for name in values if name.startswith((f"{matrix}weight", f"{matrix}input_"))]
                parts = {name.removeprefix(matrix): values.pop(name) for name in names}
                values[f"{matrix}weight"] = decode_matrix(parts, integer_bits(layer))
        if hasattr(layer, "org_vocab_size") and "weight" in values:
            values["weight"] = values["weight"][: layer.org_vocab_size]  # vLLM pads the vocabulary.
        for name, value in values.items():
            found[f"{path}.{name}".lstrip(".")] = value.float().numpy().copy()
    return found


def save_and_predict(model, config, tokens):
    np.savez(f"{config.model_config.model}/parameters.npz", **parameters_of(model))
    return predict(model, config, tokens)


loading._predict = save_and_predict


def register():
    """Importing did the work. A test may append a `register` of its own."""
