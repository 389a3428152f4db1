"""Quantizes a model with llm-compressor at its defaults, as the peer of our safetensors variants.

It imports nothing of quantfleet, and runs in an environment of its own:

    python -m venv peer && peer/bin/pip install torch==2.13.0 llmcompressor==0.15.0
    peer/bin/python benchmarks/llm_compressor_peer.py MODEL windows.npy awq W4A16_ASYM OUT --group-size 64

The last line that it prints is JSON, with the seconds taken from loading the model to saving it.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

_GROUPED = ("W4A16", "W4A16_ASYM", "W8A16")
_OTHERS = ("NVFP4A16", "NVFP4A4", "MXFP4A16", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Quantize a model with llm-compressor, on the CPU.")
    parser.add_argument("model", help="a folder, or a Hugging Face id")
    parser.add_argument("windows", type=Path, help="a .npy of token ids, [windows, width]")
    parser.add_argument("method", choices=["auto-round", "awq", "gptq", "smoothquant+gptq", "rtn"])
    parser.add_argument("scheme", choices=_GROUPED + _OTHERS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--group-size", type=int, help="for integers in groups (default: the preset's 128)")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    if arguments.group_size and arguments.scheme not in _GROUPED:
        parser.error(f"{arguments.scheme} has no choice of groups. Remove --group-size.")
    return arguments


def make_recipe(method: str, scheme_name: str, group_size: int | None) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    scheme = preset_name_to_scheme(scheme_name.replace("NVFP4A4", "NVFP4"), ["Linear"])
    if group_size:
        scheme.weights.group_size = group_size
    settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if method == "auto-round":  # Compiling changes only its speed, and needs a C++ compiler.
        return [AutoRoundModifier(**settings, enable_torch_compile=False)]
    if method == "smoothquant+gptq":  # The strength is that of its own W8A8 example.
        return [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**settings)]
    if method == "gptq":
        return [GPTQModifier(**settings)]
    return [AWQModifier()] * (method == "awq") + [QuantizationModifier(**settings)]


def main() -> None:
    arguments = parse_arguments()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import numpy as np
    import torch
    from llmcompressor import oneshot
    from llmcompressor.pipelines.cache import IntermediatesCache
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(arguments.threads)
    # AWQ pins its activations for a GPU, which is an error where there is none.
    IntermediatesCache.pin_memory = lambda *_: None
    recipe = make_recipe(arguments.method, arguments.scheme, arguments.group_size)
    data: dict[str, Any] = {}
    if arguments.method != "rtn" or arguments.scheme == "NVFP4A4":
        windows = torch.from_numpy(np.load(arguments.windows).astype(np.int64))
        samples: Any = [
            {"input_ids": window, "attention_mask": torch.ones_like(window)} for window in windows
        ]
        data = {"dataset": torch.utils.data.DataLoader(samples), "num_calibration_samples": len(samples)}

    started = time.perf_counter()
    # Most CPUs multiply bfloat16 many times more slowly, which would be unfair to the peer.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data)
    model.save_pretrained(arguments.output, save_compressed=True)
    tokenizer.save_pretrained(arguments.output)
    print(json.dumps({"seconds": round(time.perf_counter() - started, 2)}))


if __name__ == "__main__":
    main()
