"""Keeps several frames in flight, and hands their results over in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from dlarun.errors import DlarunError, UsageError

T = TypeVar("T")
R = TypeVar("R")
MAX_DEPTH = 16


def check_depth(depth: int) -> None:
    if depth not in range(1, MAX_DEPTH + 1):
        raise UsageError(f"depth is the number of frames in flight, from 1 to {MAX_DEPTH}, not {depth!r}.")


def overlap(start: Callable[[T], Callable[[], R]], items: Iterable[T], depth: int) -> Iterator[R]:
    """`start` begins an item and returns a function that finishes it. Items are read on the caller's thread.

    An error takes the place of the item that met it: the results before it still come out.
    """
    pending: deque[Callable[[], R]] = deque()
    started = map(start, items)
    try:
        while True:
            try:
                pending.append(next(started))
            except Exception as end:
                while pending:
                    yield pending.popleft()()
                if isinstance(end, StopIteration):
                    return
                raise
            if len(pending) == depth:
                yield pending.popleft()()
    finally:
        for finish in pending:  # the caller stopped early
            with suppress(DlarunError):
                finish()
