"""Keeps a long-lived worker from holding on to the peak of its last task."""

import ctypes
import gc
import sys

# Only glibc has it, and only glibc keeps large freed arrays in its heap.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()  # Other tasks share the GPU.
    if _trim:
        _trim(0)
