"""Where the emulated compiler puts each I/O element, from the formats' definitions."""

from collections.abc import Sequence
from math import prod

import numpy as np

from dlarun.emulator.program import Binding
from dlarun.emulator.settings import Settings
from dlarun.formats.tensor import Tensor, describe
from dlarun.layout import Layout


def _up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def bind(
    name: str,
    shape: Sequence[int],
    dtype: str,
    format: str,
    scale: float | None,
    graph_dtype: str,
    settings: Settings,
) -> Binding:
    item = np.dtype(dtype).itemsize
    if format == "linear":
        return Binding(name, shape, dtype, format, 1, (), prod(shape) * item, scale, graph_dtype)
    n, c, h, w = shape
    lanes = {"dla_linear": 1, "dla_hwc4": 1 if c == 1 else 4, "chw16": 16, "chw32": 32}[format]
    alignment = {"dla_linear": 64, "dla_hwc4": 64 if settings.soc == "orin" else 32}.get(format, 1)
    row = _up(w * lanes * item, alignment) + settings.extra_row_bytes
    batch = _up(c, lanes) // lanes * h * row
    return Binding(name, shape, dtype, format, lanes, (batch, h * row, row), n * batch, scale, graph_dtype)


def descriptor(binding: Binding, settings: Settings) -> Tensor:
    layout = Layout(
        binding.shape, binding.dtype, binding.format, strides=binding.strides, nbytes=binding.nbytes
    )
    tensor = describe(binding.name, layout)._replace(name=binding.name + settings.name_suffix)
    return tensor if settings.image_channels == 4 else tensor._replace(shape=layout.shape)
