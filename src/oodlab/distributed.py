"""Rank, world size and collective operations of the processes that run one job. Only rank 0 writes results.

Outside `join_process_group` the world size is 1, even if the calling program has a process group of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import batched
from typing import Any

from torch import distributed, nn

_rank, _world_size = 0, 1


def get_rank() -> int:
    return _rank


def get_world_size() -> int:
    return _world_size


def is_rank_zero() -> bool:
    return _rank == 0


@contextmanager
def join_process_group() -> Iterator[None]:
    """Use torch's default process group within the block, and destroy it afterward."""
    global _rank, _world_size
    _rank, _world_size = distributed.get_rank(), distributed.get_world_size()
    try:
        yield
    finally:
        leave_process_group()
        _rank = 0


def leave_process_group() -> None:
    """Destroy the process group. Each process keeps its rank and continues with a world size of 1."""
    global _world_size
    if _world_size > 1:
        _world_size = 1
        distributed.destroy_process_group()


def run_on_rank_zero[**P](function: Callable[P, None]) -> Callable[P, None]:
    @wraps(function)
    def call_if_rank_zero(*args: P.args, **kwargs: P.kwargs) -> None:
        if is_rank_zero():
            function(*args, **kwargs)

    return call_if_rank_zero


def gather_objects[T](value: T) -> list[T]:
    """Return every rank's `value`, ordered by rank."""
    values: list[Any] = [value] * _world_size
    if _world_size > 1:
        distributed.all_gather_object(values, value)
    return values


def wait_for_all_ranks() -> None:
    gather_objects(None)


def get_rank_slice() -> slice:
    """Return the slice that selects this rank's part of a batch or sequence."""
    return slice(_rank, None, _world_size)


def map_across_ranks[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but each item is processed by one rank, and every rank receives all results in order."""
    for group in batched(items, _world_size, strict=False):
        for results in gather_objects([function(item) for item in group[get_rank_slice()]]):
            yield from results


def broadcast_buffers(module: nn.Module) -> None:
    """Copy rank 0's buffers to all ranks. DDP does not synchronize batch norm's last update."""
    if _world_size > 1:
        sources = gather_objects([buffer.cpu() for buffer in module.buffers()])[0]
        for buffer, source in zip(module.buffers(), sources, strict=True):
            buffer.copy_(source)
