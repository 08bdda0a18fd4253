"""Native memory that the CPU can reach, lent out as arrays that may outlive their runner."""

import ctypes
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dlarun.errors import DeviceError
from dlarun.ports import Array


def _release_quietly(release: Callable[[], object]) -> None:
    with suppress(DeviceError):
        release()


def _bytes_at(address: int, nbytes: int) -> Any:
    return (ctypes.c_uint8 * nbytes).from_address(address)


class Block:
    """`array` is for the pipeline's own use, under its lock. Users get theirs from `lend`."""

    def __init__(self, address: int, nbytes: int, release: Callable[[], object]) -> None:
        self.address, self.nbytes = address, nbytes
        self._release = release
        self._memory = _bytes_at(address, nbytes)
        self.array: Array = np.ndarray(nbytes, np.uint8, self._memory)
        # Every view of a lent array keeps that array alive, so one weak reference tracks them all.
        self.borrower: Callable[[], Array | None] = lambda: None

    def lend(self, shape: tuple[int, ...], dtype: str) -> Array:
        """The block as an array. It has one borrower at a time."""
        array: Array = np.ndarray(shape, dtype, self._memory)
        self.borrower = weakref.ref(array)
        return array

    def close(self) -> None:
        """Free the memory now, or when its borrower lets go."""
        borrower = self.borrower()
        if borrower is None:
            self._release()
        else:
            weakref.finalize(borrower, _release_quietly, self._release).atexit = False
