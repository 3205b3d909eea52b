"""Keeping a long loop's resident memory flat."""

import ctypes
import sys

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """Give the heap's free pages back to the system, where the C library is glibc.

    glibc often cannot fit one of torch's aligned blocks into the hole that an equal one left. Without this,
    a loop that keeps only small results grows by megabytes a turn.
    """
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(ctypes.c_size_t(0))
