"""Chooses the code that runs a conversion: a plain copy, a compiled kernel, or NumPy until there is one."""

import threading
import warnings
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from dlarun.errors import DlarunError
from dlarun.layout import numpy_kernel
from dlarun.layout.conversion import Conversion, Kernel
from dlarun.layout.cpu import loader
from dlarun.layout.cpu.targets import host_target
from dlarun.ports import Array

# NumPy serves a conversion's first call, and more until it has moved this many elements.
PATIENCE = 1 << 14
# However small the array, a call to NumPy costs about as much as this many.
CALL_COST = 1 << 9


class Choice:
    """One conversion's best code so far. Call `run`, which changes once, when the choice is `settled`."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion, self._served = conversion, 0
        self._numpy: Kernel = partial(numpy_kernel.convert, conversion)
        self._target = host_target() if conversion.has_kernel and not conversion.plain_copy else None
        self.run: Kernel = self._serve
        self.settled, self._lock = False, threading.Lock()
        self._settle(compiling=False)

    def settle(self) -> None:
        with self._lock:
            if not self.settled:
                self._settle(compiling=True)

    def _settle(self, compiling: bool) -> None:
        kernel: Kernel | None = self._numpy
        try:
            if self._conversion.plain_copy:
                kernel = partial(_copy, self._conversion)
            elif self._target:
                kernel = loader.stored_kernel(self._conversion, self._target)
                if kernel is None and compiling:
                    kernel = loader.compile_kernel(self._conversion, self._target)
        except (DlarunError, ImportError, OSError, RuntimeError) as error:
            kernel = self._numpy
            warnings.warn(f"dlarun packs with NumPy, which is slower: {error}", RuntimeWarning, stacklevel=1)
        if kernel is not None:
            self.run, self.settled = kernel, True

    def _serve(self, factors: Array, buffer: Array, array: Array) -> None:
        if self._served >= PATIENCE:
            self.settle()
        self._served += max(CALL_COST, array.size)
        (self.run if self.settled else self._numpy)(factors, buffer, array)


def choose(conversion: Conversion) -> Choice:
    return _shared_choice(conversion.merged())


def bind(conversion: Conversion, factors: Array, buffer: Array, fast: bool) -> Callable[[Array], None]:
    """A function of the host array alone."""
    if conversion.plain_copy:
        return _bound_copy(conversion, buffer)
    choice = choose(conversion)
    if fast:
        choice.settle()
    if choice.settled:
        return partial(choice.run, factors, buffer)
    return lambda array: choice.run(factors, buffer, array)


_shared_choice = lru_cache(maxsize=1024)(Choice)


def _copy(conversion: Conversion, factors: Array, buffer: Array, array: Array) -> None:
    _bound_copy(conversion, buffer)(array)


def _bound_copy(conversion: Conversion, buffer: Array) -> Callable[[Array], None]:
    typed = np.frombuffer(buffer, conversion.device)

    def pack(array: Array) -> None:
        typed[...] = array.ravel()

    def unpack(array: Array) -> None:
        array.ravel()[...] = typed

    return pack if conversion.packs else unpack
