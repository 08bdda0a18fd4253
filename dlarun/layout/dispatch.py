"""Chooses the code that runs a conversion."""

from collections.abc import Callable
from functools import partial

from dlarun.layout import numpy_kernel
from dlarun.layout.conversion import Conversion
from dlarun.ports import Array


def kernel_for(conversion: Conversion, fast: bool = False) -> Callable[[Array, Array, Array], None]:
    return partial(numpy_kernel.convert, conversion.merged())


def bind(conversion: Conversion, factors: Array, buffer: Array, fast: bool) -> Callable[[Array], None]:
    return partial(kernel_for(conversion, fast), factors, buffer)
