"""The kernels compile for real GPUs, on a machine that has none."""

import re

import pytest

from quantfleet_kernels.formats import ALL_FORMATS
from quantfleet_kernels.search import plan_search
from tests.kernels.cuda import backends
from tests.kernels.cuda.backends import CODEBOOKS, ROW_SCALED, TESTED
from workers.kernel_check import QUANTIZED

# TESTED is compiled for sm_90. For sm_80, to save time, only these, which take every branch.
COVERING = ["Q4_1", "Q4_K", "IQ4_XS", "NVFP4", "INT4_ASYM_G128", "INT4_G64", "IQ1_S", "IQ3_XXS"]


@pytest.fixture(scope="module")
def compiler(pytestconfig):
    """Triton's cache is keyed by source, constants, target and compiler, so only what changed is compiled."""
    cache = str(pytestconfig.cache.mkdir("triton"))
    with backends.triton_process(
        TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache, TRITON_DISABLE_LINE_INFO="1"
    ) as call:
        yield call


def branches(name):
    """Return the compile-time conditions in the kernels, each with the way it goes for a type."""
    if book := ALL_FORMATS[name].codebook:  # One kernel serves both solvers.
        return {("signs", book.sign_bits > 0), ("width", book.width)}
    taken = set()
    for with_feedback in {False, ALL_FORMATS[name].takes_feedback}:
        search = plan_search(ALL_FORMATS[name], 1.0, with_feedback=with_feedback)
        conditions = {
            "group size": search.group_size,
            "offsets and units": (search.has_offsets, search.has_block_units, search.has_zero_points),
            "fits": len(search.overshoots) > 0,
            "compares stored scales": search.stored_trials > 1 or search.codes.is_table,
            "codes": (search.codes.is_table, search.codes.relative_spacing > 0),
            "longer negative side": -search.codes.low > search.codes.high,
            "float scales": search.scales.relative_spacing > 0,
        }
        taken |= {(with_feedback, *condition) for condition in conditions.items()}
    return taken


def test_the_covering_types_take_every_branch():
    covered = set().union(*map(branches, COVERING))
    for name in QUANTIZED:
        assert not branches(name) - covered, f"add {name} to COVERING"


@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, 80) for name in COVERING] + [(name, 90) for name in TESTED + CODEBOOKS + ROW_SCALED],
)
def test_every_kernel_compiles(name, capability, compiler):
    fmt = ALL_FORMATS[name]
    kernels = compiler(backends.compile_launches, capability, fmt)

    needed = {
        "solve_tiles": fmt.grids,
        "sweep_groups": not fmt.codebook and fmt.takes_feedback,
        "fit_units": fmt.grids and fmt.grids.has_block_units,
        "solve_blocks": fmt.codebook,
    }
    assert set(kernels) == {kernel for kernel, is_needed in needed.items() if is_needed}
    for ptx, cubin in kernels.values():
        assert f".target sm_{capability}" in ptx and cubin.startswith(b"\x7fELF")
        # The interpreter would show none of these: lost precision, or weights loaded one at a time.
        assert not re.search(r"\.tf32|\.ftz", ptx)
        assert "ld.global.v4" in ptx
