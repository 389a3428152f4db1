"""The Triton encoders' speed and error beside the CPU's: `python -m benchmarks.cuda_encoders --help`.

This needs only the kernels package, numpy, numba, torch and triton, so it brings its own decoder.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from quantfleet_kernels.encode import encode
from quantfleet_kernels.feedback import Factor, InputMoments, encode_with_feedback, factorize
from quantfleet_kernels.formats import ALL_FORMATS, FP16, TABLE_POINTS, Format, Grid, tensor_scale
from quantfleet_kernels.ggml_layout import LAYOUTS, symbol_map
from quantfleet_kernels.search import normalize_importance

Floats = NDArray[np.float32]

QUANTIZED = [name for name, fmt in ALL_FORMATS.items() if fmt.grids]
_WIDEST_BLOCK = max(fmt.block_size for fmt in ALL_FORMATS.values())
_SUBSPACE = 48


class Sample(NamedTuple):
    weight: Floats
    inputs: Floats  # [tokens, columns]

    @property
    def importance(self) -> Floats:
        return np.square(self.inputs).mean(axis=0)

    def factor(self, device: torch.device) -> Factor:
        moments = InputMoments(self.inputs.shape[1], device)
        moments.add(torch.from_numpy(self.inputs), held_out=False)
        factor = factorize(moments)
        assert factor is not None
        return factor

    def weighted_errors(self, decoded: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return what the scale search minimises, for each of the first rows."""
        return np.square(decoded - self.weight[: len(decoded)]) @ self.importance

    def output_errors(self, decoded: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return what error feedback minimises, for each of the first rows."""
        return np.square((decoded - self.weight[: len(decoded)]) @ self.inputs.T).sum(axis=1)


def synthetic(rows: int, columns: int, tokens: int) -> Sample:
    """Return heavy-tailed weights, and tokens near one subspace in columns of uneven size."""
    random = np.random.default_rng(0)
    weight = 0.02 * random.standard_t(6, (rows, columns))
    shared = random.standard_normal((tokens, _SUBSPACE)) @ random.standard_normal((_SUBSPACE, columns))
    inputs = (shared + 2 * random.standard_normal((tokens, columns))) * random.lognormal(0, 0.5, columns)
    return Sample(weight.astype(np.float32), inputs.astype(np.float32))


def _points(patterns: NDArray[np.int32], grid: Grid) -> NDArray[np.float64]:
    """Return what bit patterns stand for, and NaN for any that is off the grid."""
    if grid.is_table:
        return np.array(TABLE_POINTS, np.float64)[patterns]
    if grid.relative_spacing == 0:
        points = np.where(patterns > grid.high + grid.bias, patterns - 256, patterns) - grid.bias
    else:
        negative = (patterns & int(grid.sign_bit)) > 0
        count = patterns - negative * grid.sign_bit - grid.bias
        doublings = np.maximum(np.floor(count * grid.relative_spacing) - 1, 0)
        size = (count - doublings / grid.relative_spacing) * grid.finest_spacing * 2**doublings
        points = np.where(negative, -size, size)
    return np.where((grid.low <= points) & (points <= grid.high), points, np.nan)


def decode(packed: NDArray[np.uint8], fmt: Format) -> NDArray[np.float64]:
    """Return the weights [rows, columns] that ggml's rows stand for, before any tensor scale."""
    assert fmt.grids is not None
    grids, at = fmt.grids, symbol_map(fmt)
    stored = packed.reshape(-1, fmt.block_bytes).T.astype(np.int32)
    symbols = np.zeros((at.total, stored.shape[1]), np.int32)
    for byte, runs in zip(stored, LAYOUTS[fmt.name](at), strict=True):
        for run in runs:
            symbols[run.symbol] |= (byte & ((1 << run.width) - 1)) << run.first
            byte = byte >> run.width
    steps = _points(symbols[at.scales : at.offsets], grids.scales)
    offsets = _points(symbols[at.offsets : at.scale_unit], grids.offsets or Grid(0.0, 0.0))
    if grids.has_block_units:
        steps *= _points(symbols[at.scale_unit], FP16)
        offsets *= -_points(symbols[at.offset_unit], FP16)
    if grids.has_zero_points:
        offsets *= -steps
    codes = _points(symbols[at.codes : at.scales], grids.codes).reshape(len(steps), grids.group_size, -1)
    return (codes * steps[:, None] + offsets[:, None]).transpose(2, 0, 1).reshape(len(packed), -1)


def _speed(run: Callable[[], object], weights: int, repeats: int) -> float:
    """Return million weights per second of wall clock, at best. run must wait for the device."""
    seconds = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        seconds = min(seconds, time.perf_counter() - start)
    return weights / seconds / 1e6


def _compare(
    on_device: Callable[[], NDArray[np.uint8]],
    on_cpu: Callable[[], NDArray[np.uint8]],
    error: Callable[[NDArray[np.uint8]], float],
    columns: int,
    repeats: int,
) -> str:
    ours, theirs = on_device(), on_cpu()  # These also compile the kernels.
    speed = _speed(on_device, len(ours) * columns, repeats)
    cpu_speed = _speed(on_cpu, len(theirs) * columns, repeats)
    ratio = error(ours[: len(theirs)]) / error(theirs)
    return f"{speed:6.0f} | {cpu_speed:6.1f} | {speed / cpu_speed:7.1f}x | {ratio:6.4f}"


def search_row(fmt: Format, sample: Sample, device: torch.device, cpu_rows: int, repeats: int) -> str:
    from quantfleet_kernels.cuda.nearest import solve

    weight, importance = torch.from_numpy(sample.weight).to(device), sample.importance
    scale, weighting = tensor_scale(fmt, np.abs(sample.weight).max()), normalize_importance(importance, fmt)
    comparison = _compare(
        lambda: encode(sample.weight, fmt, importance, scale, gpu=str(device)),
        lambda: encode(sample.weight[:cpu_rows], fmt, importance, scale),
        lambda packed: sample.weighted_errors(decode(packed, fmt) * scale).sum(),
        weight.shape[1],
        repeats,
    )
    alone = _speed(lambda: solve(weight, fmt, weighting, scale)[0, 0, 0, 0].item(), weight.numel(), repeats)
    return f"| {fmt.name:<6} | {comparison} | {alone:12.0f} |"


def feedback_row(
    fmt: Format, sample: Sample, factor: Factor, cpu_factor: Factor, cpu_rows: int, repeats: int
) -> str:
    cpu_weight, scale = torch.from_numpy(sample.weight), tensor_scale(fmt, np.abs(sample.weight).max())
    weight = cpu_weight.to(factor.order.device)
    comparison = _compare(
        lambda: encode_with_feedback(weight, fmt, factor, scale),
        lambda: encode_with_feedback(cpu_weight[:cpu_rows], fmt, cpu_factor, scale),
        lambda packed: sample.output_errors(decode(packed, fmt) * scale).sum(),
        weight.shape[1],
        repeats,
    )
    return f"| {fmt.name:<6} | {comparison} |"


def report(formats: list[Format], sample: Sample, device: torch.device, cpu_rows: int, repeats: int) -> None:
    print("Speed: million weights per second; the GPU's includes copies, and packing on one core")
    print("Error: squared, the GPU's over the CPU's, on the rows that both encode")
    heading = "| Type   |    GPU | 1 core | Speed-up |  Error |"
    rule = "|--------|-------:|-------:|---------:|-------:|"
    print(f"\nScale search\n\n{heading} Kernel alone |\n{rule}-------------:|")
    for fmt in formats:
        print(search_row(fmt, sample, device, cpu_rows, repeats), flush=True)
    print(f"\nError feedback, given the factor\n\n{heading}\n{rule}")
    factors = sample.factor(device), sample.factor(torch.device("cpu"))
    for fmt in formats:
        if fmt.takes_feedback:
            print(feedback_row(fmt, sample, *factors, cpu_rows, repeats), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", action="append", choices=QUANTIZED, help="repeatable; default: all")
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--columns", type=int, default=4096, help=f"a multiple of {_WIDEST_BLOCK}")
    parser.add_argument("--tokens", type=int, default=4096, help="how many the Hessian sums")
    parser.add_argument("--cpu-rows", type=int, default=512, help="how many of the rows the CPU encodes")
    parser.add_argument("--repeats", type=int, default=3, help="timings of which the best counts")
    parser.add_argument("--gpu", type=int, default=0, help="the CUDA device's index")
    options = parser.parse_args(arguments)
    if min(options.rows, options.columns, options.tokens, options.cpu_rows, options.repeats) < 1:
        parser.error("sizes and repeats must be positive.")
    if options.columns % _WIDEST_BLOCK:
        parser.error(f"--columns is {options.columns}, but must be a multiple of {_WIDEST_BLOCK}.")
    if not 0 <= options.gpu < torch.cuda.device_count():
        raise SystemExit(
            f"This benchmark needs CUDA device {options.gpu}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. For the CPU kernels, run `python -m benchmarks.encoders`."
        )

    torch.set_num_threads(1)
    device = torch.device("cuda", options.gpu)
    print(f"Device: {torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    print(f"Weights: {options.rows} by {options.columns}, synthetic and seeded")
    formats = [ALL_FORMATS[name] for name in options.type or QUANTIZED]
    sample = synthetic(options.rows, options.columns, options.tokens)
    report(formats, sample, device, options.cpu_rows, options.repeats)


if __name__ == "__main__":
    main()
