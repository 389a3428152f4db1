"""What giving memory back costs between a task's steps, and at its end."""

import gc
from collections import Counter

import pytest
import torch

from cluster.memory import release_free_memory, release_task_memory


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(gc, "collect", lambda: counts.update(["collect"]))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: counts.update(["empty_cache"]))
    return counts


@pytest.mark.parametrize("on_gpu", [False, True])
def test_only_the_end_of_a_gpu_task_collects(on_gpu, calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: on_gpu)
    for _ in range(3):
        release_free_memory()
    assert not calls
    release_task_memory()
    assert calls == ({"collect": 1, "empty_cache": 1} if on_gpu else {})
