"""Keeps a long-lived worker from holding on to the peak of its last task."""

import ctypes
import sys

# Only glibc has it, and only glibc keeps large freed arrays in its heap.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    if _trim:
        _trim(0)
