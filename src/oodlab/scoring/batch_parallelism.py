"""Runs one batch per CPU core, which is faster than parallelizing each small layer."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

MAX_WORKER_COUNT = 8  # each holds a batch's memory, and takes the GIL between layers


def map_over_cores[T, R](function: Callable[[T], R], batches: Sequence[T]) -> Iterable[R]:
    """Map `function` over `batches` in order, using `torch.get_num_threads()` threads in total."""
    _raise_mmap_threshold()
    thread_count = torch.get_num_threads()
    worker_count = max(
        count for count in range(1, min(len(batches), MAX_WORKER_COUNT) + 1) if thread_count % count == 0
    )
    if worker_count == 1:
        return map(function, batches)
    try:
        with ThreadPoolExecutor(
            worker_count, initializer=_set_thread_count, initargs=(thread_count // worker_count,)
        ) as pool:
            return list(pool.map(function, batches))
    finally:
        torch.set_num_threads(thread_count)  # the last setting is also the default of every thread started later


def _set_thread_count(count: int) -> None:
    torch.get_num_threads()  # a thread's first call applies the default, which would undo the next line
    torch.set_num_threads(count)


def _raise_mmap_threshold() -> None:
    """Free a large block, so that glibc reuses smaller ones instead of unmapping them and faulting them in again.

    Its dynamic threshold rises to the largest freed block, up to 32 MiB: see M_MMAP_THRESHOLD in mallopt(3).
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
