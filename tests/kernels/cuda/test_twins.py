"""The Triton kernels beside the CPU's: the same tests under Triton's interpreter and on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch

from quantfleet_kernels.encode import encode
from quantfleet_kernels.feedback import encode_with_feedback
from quantfleet_kernels.formats import ALL_FORMATS, tensor_scale
from tests.kernels.cuda import backends
from tests.kernels.cuda.backends import CODEBOOKS, ROW_SCALED, TESTED
from tests.kernels.cuda.reference import decode
from workers.kernel_check import Sample, synthetic

LARGEST = float(np.finfo(np.float32).max)
CPU = torch.device("cpu")


class Backend(NamedTuple):
    call: Callable
    device: str

    def run(self, function, *arguments):
        return self.call(function, self.device, *arguments)

    def shape(self, rows, columns):
        """The interpreter is slow. A GPU gets enough programs for a race between them to show."""
        return (rows, columns) if self.device == "cpu" else (rows + 4000, columns + 768)


@pytest.fixture(scope="module", params=["interpreter", pytest.param("gpu", marks=pytest.mark.cuda)])
def backend(request):
    interpreted = request.param == "interpreter"
    if not (interpreted or torch.cuda.is_available()):
        pytest.skip("there is no CUDA device")
    # The last GPU, which is not the current one if there are several.
    device = "cpu" if interpreted else f"cuda:{torch.cuda.device_count() - 1}"
    with backends.triton_process(TRITON_INTERPRET=str(int(interpreted))) as call:
        yield Backend(call, device)


def degenerate_rows(columns):
    noise = np.random.default_rng(1).standard_normal(columns)
    signs, ones = np.sign(noise), np.ones(columns)
    spike = np.where(np.arange(columns) == 7, LARGEST, 1e-45)
    every_size = signs * np.logspace(-45, 38, columns)
    rows = [
        0 * ones,
        spike,
        every_size,
        signs * LARGEST,
        noise * 1e-38,
        noise * 1e-8,
        ones * 65504,
        -0.37 * ones,
    ]
    return np.array(rows, np.float32)


def mixed_sample(rows, columns):
    """Return a sample whose last rows are degenerate, how many come before those, and their amax."""
    weight, inputs = synthetic(rows, columns, tokens=512)
    degenerate = degenerate_rows(columns)
    ordinary = rows - len(degenerate)
    weight[:ordinary] *= np.logspace(-2, 2, ordinary, dtype=np.float32)[:, None]
    weight[ordinary:] = degenerate
    return Sample(weight, inputs), ordinary, np.abs(weight[:ordinary]).max()


def assert_equal_on_average(ratios, spread):
    """Rounding noise settles ties, as between fits one code apart, and that moves a row's error by spread."""
    logarithms = np.log(ratios)
    assert abs(logarithms.mean()) < 4 * spread / len(ratios) ** 0.5
    assert logarithms.max() < 10 * spread


@pytest.mark.parametrize("name", TESTED)
def test_the_search_matches_the_cpus_error(name, backend):
    fmt = ALL_FORMATS[name]
    # Two programs each way, with spare rows, and spare columns where blocks are narrow.
    sample, ordinary, amax = mixed_sample(*backend.shape(29, 256 + fmt.block_size))
    sample.inputs[:, 40:96] = 0
    arguments = sample.weight, fmt, sample.importance, (scale := tensor_scale(fmt, amax))

    ours = decode(backend.run(backends.search, *arguments), fmt) * scale
    theirs = decode(encode(*arguments), fmt) * scale

    ratios = sample.weighted_errors(ours[:ordinary]) / sample.weighted_errors(theirs[:ordinary])
    assert np.median(ratios) == pytest.approx(1, abs=2e-4)
    assert_equal_on_average(ratios, spread=0.015)
    assert np.isfinite(ours).all() and not ours[ordinary].any()
    worst, cpu_worst = (np.abs(decoded - sample.weight)[ordinary:].max(axis=1) for decoded in (ours, theirs))
    assert (worst <= 1.5 * cpu_worst + 2e-3 * np.abs(sample.weight[ordinary:]).max(axis=1)).all()


def sweep_cases():
    fed_back = [ALL_FORMATS[name] for name in TESTED + ROW_SCALED if ALL_FORMATS[name].takes_feedback]
    whole_and_part_panel = ("Q4_0", 19, 288)
    return [(fmt.name, 16, max(fmt.block_size, 128)) for fmt in fed_back] + [whole_and_part_panel]


@pytest.mark.parametrize(("name", "rows", "columns"), sweep_cases())
def test_the_sweep_matches_the_cpus_error(name, rows, columns, backend):
    fmt = ALL_FORMATS[name]
    sample, ordinary, amax = mixed_sample(*backend.shape(rows, columns))
    scale = tensor_scale(fmt, amax)

    ours = decode(backend.run(backends.sweep, sample, fmt, scale), fmt) * scale
    packed = encode_with_feedback(torch.from_numpy(sample.weight), fmt, sample.factor(CPU), scale)
    theirs = decode(packed, fmt) * scale

    ratios = sample.output_errors(ours[:ordinary]) / sample.output_errors(theirs[:ordinary])
    assert_equal_on_average(ratios, spread=0.12)
    if backend.device == "cpu":  # Too few rows for a sharp average, but short ones, which often meet no tie.
        assert np.isclose(ratios, 1, rtol=1e-4).mean() >= 0.25
    assert np.isfinite(ours).all() and not ours[ordinary].any()


@pytest.mark.parametrize("name", CODEBOOKS)
@pytest.mark.parametrize("feeds_back", [False, True], ids=["search", "sweep"])
def test_codebooks_match_the_cpus_error(name, feeds_back, backend):
    fmt = ALL_FORMATS[name]
    blocks = 2 if name == "IQ2_XXS" else 1  # The others share its way from block to block.
    sample, ordinary, _ = mixed_sample(*backend.shape(13 * blocks, 256 * blocks))
    if feeds_back:
        on_cpu = encode_with_feedback(torch.from_numpy(sample.weight), fmt, sample.factor(CPU))
        packed, errors = backend.run(backends.sweep, sample, fmt, 1.0), sample.output_errors
    else:
        on_cpu = encode(sample.weight, fmt, sample.importance)
        packed, errors = (
            backend.run(backends.search, sample.weight, fmt, sample.importance),
            sample.weighted_errors,
        )
    ours, theirs = (gguf.dequantize(each, gguf.GGMLQuantizationType[name]) for each in (packed, on_cpu))

    ratios = errors(ours[:ordinary]) / errors(theirs[:ordinary])
    assert_equal_on_average(ratios, spread=0.12 if feeds_back else 0.015)
    if backend.device == "cpu":
        assert np.isclose(ratios, 1, rtol=1e-4).any()
    assert np.isfinite(ours).all() and not ours[ordinary].any()


def test_a_rows_bytes_depend_neither_on_its_neighbours_nor_on_strides(backend):
    weight, fmt = synthetic(*backend.shape(19, 64), tokens=1).weight, ALL_FORMATS["NVFP4"]
    whole = backend.run(backends.search, weight, fmt)
    np.testing.assert_array_equal(backend.run(backends.search, np.asfortranarray(weight[5:]), fmt), whole[5:])
    assert backend.run(backends.search, weight[:0], fmt).shape == (0, whole.shape[1])


@pytest.mark.parametrize("name", [name for name, fmt in ALL_FORMATS.items() if fmt.is_float])
def test_float_types_give_the_cpus_bytes(name, backend):
    arguments = degenerate_rows(33), ALL_FORMATS[name]
    np.testing.assert_array_equal(backend.run(backends.search, *arguments), encode(*arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": np.zeros((1, 64))}, "float32 matrix"),
        ({"weight": np.zeros(64, np.float32)}, "float32 matrix"),
        ({"weight": np.zeros((1, 96), np.float32)}, "multiple of 64"),
        ({"weight": np.float32([[0] * 63 + [np.nan]])}, "NaN or infinity"),
        ({"weight": np.float32([[0] * 63 + [-np.inf]])}, "NaN or infinity"),
        ({"importance": np.ones(32, np.float32)}, r"needs \[64\]"),
        ({"tensor_scale": 0.0}, "tensor scale of 0"),
    ],
)
def test_bad_arguments_are_refused(changes, message, backend):
    weight = np.zeros((1, 64), np.float32)
    arguments = {
        "weight": weight,
        "fmt": ALL_FORMATS["NVFP4"],
        "importance": None,
        "tensor_scale": 1.0,
    } | changes
    with pytest.raises(ValueError, match=message):
        backend.run(backends.search, *arguments.values())
