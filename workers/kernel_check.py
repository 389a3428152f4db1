"""Runs each CUDA kernel beside the CPU's, on the same weights, for its error and its speed.

It needs only the kernels package, numpy, numba, gguf, torch and triton.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.feedback import Factor, InputMoments, encode_with_feedback, factorize
from quantfleet_kernels.formats import ALL_FORMATS, Format, tensor_scale
from workers.kernel_figures import KernelFigures

Floats = NDArray[np.float32]
Packed = NDArray[np.uint8]
T = TypeVar("T")

QUANTIZED = [name for name, fmt in ALL_FORMATS.items() if fmt.grids or fmt.codebook]
_SUBSPACE = 48
# The two back ends settle ties differently, which moves a row's error by about this share.
_ROW_SPREAD = {"search": 0.015, "gptq": 0.12}
_TOLERANCE = 0.02  # Of the whole error, beyond what that spread explains.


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

    def weighted_errors(self, decoded: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return what the scale search minimises, for each of the first rows."""
        return np.square(decoded - self.weight[: len(decoded)]) @ self.importance

    def output_errors(self, decoded: NDArray[np.floating]) -> NDArray[np.floating]:
        """Return what error feedback minimises, for each of the first rows."""
        return np.square((decoded - self.weight[: len(decoded)]) @ self.inputs.T).sum(axis=1)


def synthetic(rows: int, columns: int, tokens: int) -> Sample:
    """Return heavy-tailed weights, and tokens near one subspace in columns of uneven size."""
    random = np.random.default_rng(0)
    weight = 0.02 * random.standard_t(6, (rows, columns))
    shared = random.standard_normal((tokens, _SUBSPACE)) @ random.standard_normal((_SUBSPACE, columns))
    inputs = (shared + 2 * random.standard_normal((tokens, columns))) * random.lognormal(0, 0.5, columns)
    return Sample(weight.astype(np.float32), inputs.astype(np.float32))


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return f"No GPU can be used: torch {torch.__version__} is built without CUDA. Install a CUDA build."
    return (
        f"No GPU can be used: torch {torch.__version__} sees none. Check nvidia-smi, CUDA_VISIBLE_DEVICES, "
        f"and that the driver is new enough for CUDA {torch.version.cuda}."
    )


def _sweep(
    weight: Floats, fmt: Format, scale: float, factor: Callable[[str], Factor], gpu: str | None
) -> Packed:
    device = gpu or "cpu"
    return encode_with_feedback(torch.from_numpy(weight).to(device), fmt, factor(device), scale)


def _timed(run: Callable[[], T], repeats: int) -> tuple[T, float]:
    """The result, and the best time in seconds. `run` must wait for its device."""
    result, seconds = run(), math.inf  # The first run compiles.
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        seconds = min(seconds, time.perf_counter() - start)
    return result, seconds


def _fault(errors: NDArray[np.floating], cpu_errors: NDArray[np.floating], spread: float) -> str | None:
    if not np.isfinite(errors).all():
        return "Its weights are not finite."
    if (ratio := errors.sum() / cpu_errors.sum()) > 1 + _TOLERANCE + 4 * spread / math.sqrt(len(errors)):
        return f"Its error is {ratio:.3g} times the CPU's."
    if (ratios := errors / cpu_errors).max() > math.exp(10 * spread):
        return f"Its error in row {ratios.argmax()} is {ratios.max():.3g} times the CPU's."
    return None


def _compare_encoders(
    sample: Sample, fmt: Format, solver: str, factor: Callable[[str], Factor], gpu: str, repeats: int
) -> KernelFigures:
    scale = tensor_scale(fmt, np.abs(sample.weight).max())
    run: Callable[[str | None], Packed]
    if solver == "search":
        run, row_errors = (
            partial(encode, sample.weight, fmt, sample.importance, scale),
            sample.weighted_errors,
        )
    else:
        run, row_errors = partial(_sweep, sample.weight, fmt, scale, factor), sample.output_errors
    packed, seconds = _timed(partial(run, gpu), repeats)
    cpu_packed, cpu_seconds = _timed(partial(run, None), repeats)
    decode = codec_for(fmt, sample.weight.shape[1]).decode
    errors, cpu_errors = (row_errors(decode(each) * np.float32(scale)) for each in (packed, cpu_packed))
    ratio = float(errors.sum() / cpu_errors.sum())
    return KernelFigures(
        fmt.name,
        solver,
        fault=_fault(errors, cpu_errors, _ROW_SPREAD[solver]),
        gpu_weights_per_second=sample.weight.size / seconds,
        cpu_weights_per_second=sample.weight.size / cpu_seconds,
        error_ratio=ratio if math.isfinite(ratio) else None,
    )


def _compare_decoders(sample: Sample, fmt: Format, gpu: str, repeats: int) -> KernelFigures:
    codec = codec_for(fmt, sample.weight.shape[1])
    packed = encode(sample.weight, fmt, None, tensor_scale(fmt, np.abs(sample.weight).max()))

    def on_gpu() -> torch.Tensor:
        decoded = codec.decode_tensor(torch.tensor(packed, device=gpu))
        decoded[-1, -1].item()  # Waits for the device.
        return decoded

    decoded, seconds = _timed(on_gpu, repeats)
    expected, cpu_seconds = _timed(partial(codec.decode, packed), repeats)
    wrong = np.count_nonzero(decoded.cpu().numpy() != expected)
    fault = f"{wrong:,} weights differ from the CPU's." if wrong else None
    return KernelFigures(fmt.name, "decode", fault, expected.size / seconds, expected.size / cpu_seconds)


def compare_kernels(
    sample: Sample, gpu: str, names: Iterable[str] = QUANTIZED, repeats: int = 1
) -> Iterator[KernelFigures]:
    """`gpu` is a torch device. Its rates include copies and packing, and the CPU's are of one core."""
    torch.set_num_threads(1)
    factor = cache(lambda device: sample.factor(torch.device(device)))
    for fmt in (ALL_FORMATS[name] for name in names):
        for kernel in ("search", "gptq", "decode") if fmt.takes_feedback else ("search", "decode"):
            try:
                if kernel == "decode":
                    figures = _compare_decoders(sample, fmt, gpu, repeats)
                else:
                    figures = _compare_encoders(sample, fmt, kernel, factor, gpu, repeats)
            except Exception as error:  # Triton's compiler and CUDA share no narrower class.
                cause = " ".join(str(error).split())[-300:]
                figures = KernelFigures(fmt.name, kernel, fault=f"{type(error).__name__}: {cause}")
            yield figures
