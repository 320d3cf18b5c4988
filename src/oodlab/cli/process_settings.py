"""Process-wide settings. The commands make them; the Python API does not."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc unmaps each large tensor and faults its pages in again, which can halve a network's speed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def limit_spin_waiting() -> None:
    """OpenMP threads spin for milliseconds after each operator, which starves one another on a busy machine.

    libgomp reads the variable when torch is imported.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Adam's moments for pixels that are always black decay into denormal numbers, which are slow on some CPUs."""
    import torch

    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
