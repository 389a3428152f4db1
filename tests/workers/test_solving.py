"""How much a solver searches and decodes to choose between error feedback and none."""

import dataclasses

import numpy as np
import pytest
import torch

from quantfleet_kernels.encode import encode
from quantfleet_kernels.feedback import encode_with_feedback
from quantfleet_kernels.formats import FORMATS, tensor_scale
from quantfleet_kernels.scalar import ScalarCodec
from tests.kernels.test_encode import heavy_tailed
from tests.kernels.test_feedback import COLUMNS, CPU, correlated, factor_of
from workers.solving import Solver

Q4_K = FORMATS["Q4_K"]


@pytest.fixture(scope="module")
def factor():
    return factor_of([correlated(0), correlated(1)], [correlated(2)])


@pytest.fixture
def rows_seen(monkeypatch):
    """How many rows went through the plain search, and how many through the decoder."""
    seen = {"encode": 0, "decode": 0}

    def count(name, method):
        def counted(codec, rows, *rest):
            seen[name] += len(rows)
            return method(codec, rows, *rest)

        monkeypatch.setattr(ScalarCodec, name, counted)

    for name in seen:
        count(name, getattr(ScalarCodec, name))
    return seen


@pytest.mark.parametrize("name", ["Q4_K", "NVFP4"])
def test_where_feedback_wins_only_a_sample_is_searched(name, factor, rows_seen):
    weight, fmt = heavy_tailed(1024, COLUMNS), FORMATS[name]
    scale = tensor_scale(fmt, np.abs(weight).max())
    codes, is_fed_back = Solver(CPU, 1, factor).solve(weight, fmt, None, scale)
    assert is_fed_back and 0 < rows_seen["encode"] < 1024 / 25 and rows_seen["decode"] < 1024 / 12
    np.testing.assert_array_equal(codes, encode_with_feedback(torch.from_numpy(weight), fmt, factor, scale))


def test_without_held_out_tokens_nothing_is_searched(factor, rows_seen):
    solver = Solver(CPU, 1, dataclasses.replace(factor, sketch=None))
    assert solver.solve(heavy_tailed(64, COLUMNS), Q4_K, None, 1.0)[1]
    assert rows_seen == {"encode": 0, "decode": 0}


@pytest.mark.parametrize("rows", [1, 20, 600])
def test_where_feedback_loses_the_search_is_kept(rows, factor):
    solver = Solver(CPU, 1, dataclasses.replace(factor, sketch=torch.eye(COLUMNS)))
    codes, is_fed_back = solver.solve(weight := heavy_tailed(rows, COLUMNS), Q4_K, None, 1.0)
    assert not is_fed_back
    np.testing.assert_array_equal(codes, encode(weight, Q4_K))


def test_threads_do_not_change_the_bytes():
    weight = heavy_tailed(50, COLUMNS)
    one, three = (Solver(None, threads).solve(weight, Q4_K, None, 1.0)[0] for threads in (1, 3))
    np.testing.assert_array_equal(one, three)
