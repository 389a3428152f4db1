"""Encoder speed and error beside ggml's, on one core: `python -m benchmarks.encoders --help`."""

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGUFReader, get_tensor_name_map
from gguf.constants import MODEL_ARCH
from numpy.typing import NDArray
from safetensors import safe_open

from benchmarks.checkpoints import download_checkpoint
from benchmarks.ggml import Ggml
from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS, Format, tensor_scale

Floats = NDArray[np.float32]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUANTIZED = [name for name, fmt in FORMATS.items() if not fmt.is_float]
_BLOCK_MATRIX = re.compile(r"(^|\.)(layers|h)\.\d+\..*\.weight$")
_STORED_TRANSPOSED = re.compile(r"\.c_(attn|proj|fc)\.weight$")  # GPT-2's Conv1D.
_MOST_BLOCKS = 256
_FAMILIES = {"K and IQ4": r"_K$|^IQ4", "codebook": r"^IQ[123]"}  # The types on which ggml spends its time.


@dataclass(frozen=True)
class Sample:
    weight: Floats
    importance: Floats


@dataclass(frozen=True)
class Result:
    """Speeds are in weights per CPU second. Errors are ours over ggml's, one per sample."""

    speed: float
    ggml_speed: float
    weighted_errors: list[float]
    plain_errors: list[float]


def checkpoint_files(model: str) -> list[Path]:
    path = Path(model)
    if not path.exists():
        path = download_checkpoint(model)
    return sorted(path.glob("*.safetensors")) if path.is_dir() else [path]


def read_matrices(files: list[Path], count: int, rows: int) -> dict[str, Floats]:
    """Return the first rows of `count` block matrices, drawn with a fixed seed."""
    found = []
    for file in files:
        with safe_open(file, "pt") as tensors:
            names = filter(_BLOCK_MATRIX.search, tensors.keys())
            found += [(file, name) for name in names if len(tensors.get_slice(name).get_shape()) == 2]
    matrices = {}
    for index in np.random.default_rng(0).permutation(len(found))[:count]:
        file, name = found[index]
        with safe_open(file, "pt") as tensors:
            tensor = tensors.get_tensor(name)
        tensor = tensor.T if _STORED_TRANSPOSED.search(name) else tensor
        matrices[name] = tensor[:rows].float().contiguous().numpy()
    return matrices


def with_importance(matrices: dict[str, Floats], imatrix: Path | None) -> list[Sample]:
    if imatrix is None:
        random = np.random.default_rng(0)
        return [Sample(w, np.exp(random.standard_normal(w.shape[1], np.float32))) for w in matrices.values()]
    sums = {tensor.name: np.ravel(tensor.data) for tensor in GGUFReader(imatrix).tensors}
    name_maps = [get_tensor_name_map(arch, _MOST_BLOCKS) for arch in (MODEL_ARCH.LLAMA, MODEL_ARCH.GPT2)]
    samples = []
    for name, weight in matrices.items():
        entries = [f"{names.get_name(name, try_suffixes=['.weight'])}.in_sum2" for names in name_maps]
        entry = next((entry for entry in entries if entry in sums), None)
        if entry is None or len(sums[entry]) != weight.shape[1]:
            raise SystemExit(f"{imatrix} has no entry that fits {name}; is it for another model?")
        samples.append(Sample(weight, sums[entry] / sums[entry.replace(".in_sum2", ".counts")]))
    return samples


def fastest(run: Callable[[], NDArray[np.uint8]], repeats: int) -> tuple[NDArray[np.uint8], float]:
    """Return run's result and its least CPU time, which leaves out other programs."""
    seconds = math.inf
    for _ in range(repeats):
        start = time.process_time()
        packed = run()
        seconds = min(seconds, time.process_time() - start)
    return packed, seconds


def measure(ggml: Ggml, fmt: Format, samples: list[Sample], repeats: int) -> Result:
    encode(samples[0].weight[:1], fmt)  # Loads or compiles the kernels.
    ggml.encode(samples[0].weight[:1], fmt)  # Builds its tables.
    seconds = ggml_seconds = 0.0
    weighted_errors, plain_errors = [], []
    for sample in samples:
        scale = tensor_scale(fmt, float(np.abs(sample.weight).max()))
        scaled = sample.weight / scale  # ggml computes no tensor scale, so it is given ours.
        ours, our_time = fastest(partial(encode, sample.weight, fmt, sample.importance, scale), repeats)
        theirs, their_time = fastest(partial(ggml.encode, scaled, fmt, sample.importance), repeats)
        seconds, ggml_seconds = seconds + our_time, ggml_seconds + their_time
        errors = [
            np.square(ggml.decode(packed, fmt) - scaled, dtype=np.float64).sum(axis=0)
            for packed in (ours, theirs, encode(sample.weight, fmt, None, scale), ggml.encode(scaled, fmt))
        ]
        weighted_errors.append((errors[0] * sample.importance).sum() / (errors[1] * sample.importance).sum())
        plain_errors.append(errors[2].sum() / errors[3].sum())
    weights = sum(sample.weight.size for sample in samples)
    return Result(weights / seconds, weights / ggml_seconds, weighted_errors, plain_errors)


def _ratios(errors: list[float]) -> str:
    return f"{np.exp(np.log(errors).mean()):.3f} ({max(errors):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a safetensors file, a folder or a Hub id")
    parser.add_argument("--imatrix", type=Path, help="llama-imatrix's GGUF file for that model")
    parser.add_argument("--type", action="append", choices=QUANTIZED, help="repeatable; default: all")
    parser.add_argument("--matrices", type=int, default=8, help="how many matrices to sample")
    parser.add_argument("--rows", type=int, default=128, help="rows taken from each")
    parser.add_argument("--repeats", type=int, default=3, help="timings of which the best counts")
    options = parser.parse_args()

    ggml = Ggml.find()
    matrices = read_matrices(checkpoint_files(options.model), options.matrices, options.rows)
    samples = with_importance(matrices, options.imatrix)
    print(f"Weights: {options.rows} rows of {len(samples)} matrices of {options.model}")
    print(f"Importance: {options.imatrix or 'synthetic (seeded log-normal); pass --imatrix for a real one'}")
    print("Speed: million weights per CPU second on one core, with importance, packing included")
    print("Error: squared, ours over ggml's; geometric mean over matrices (worst matrix)\n")
    print("| Type    |  Ours |  ggml | Speed-up | Weighted error | Error, no importance |")
    print("|---------|------:|------:|---------:|---------------:|---------------------:|")
    speed_ups = {}
    for name in options.type or QUANTIZED:
        fitting = [sample for sample in samples if sample.weight.shape[1] % FORMATS[name].block_size == 0]
        if not fitting:
            print(f"| {name:<7} | no sampled matrix has a width that fits |")
            continue
        result = measure(ggml, FORMATS[name], fitting, options.repeats)
        speed_ups[name] = result.speed / result.ggml_speed
        print(
            f"| {name:<7} | {result.speed / 1e6:5.0f} | {result.ggml_speed / 1e6:5.1f} "
            f"| {result.speed / result.ggml_speed:7.1f}x | {_ratios(result.weighted_errors):>14} "
            f"| {_ratios(result.plain_errors):>20} |"
        )
    for family, pattern in _FAMILIES.items():
        if own := [ratio for name, ratio in speed_ups.items() if re.search(pattern, name)]:
            mean = statistics.geometric_mean(own)
            print(f"Geometric mean speed-up over {len(own)} {family} types: {mean:.1f}x")


if __name__ == "__main__":
    main()
