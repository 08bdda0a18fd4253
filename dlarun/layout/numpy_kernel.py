"""Conversions in NumPy. They serve until compiled code is at hand, and give the same bytes."""

from collections.abc import Iterator

import numpy as np

from dlarun.layout.conversion import GAINS, MEANS, SCALE, Conversion
from dlarun.ports import Array


def convert(conversion: Conversion, factors: Array, buffer: Array, array: Array) -> None:
    """Pack `array` into `buffer`, or unpack `buffer` into `array`."""
    g, scale = conversion.geometry, factors[SCALE]
    with np.errstate(all="ignore"):
        if conversion.image:
            array = _normalized(conversion, factors, array)
        array = array.reshape(g.n, g.c, g.h, g.w)
        if conversion.packs:
            if g.nbytes != g.elements * g.itemsize:
                buffer.fill(0)
            for host, device in _matching_views(conversion, _cast(array, conversion.device, scale), buffer):
                device[...] = host
        else:
            raw = array if conversion.host == conversion.device else np.empty(array.shape, conversion.device)
            for host, device in _matching_views(conversion, raw, buffer):
                host[...] = device
            if raw is not array:
                array[...] = _cast(raw, conversion.host, scale)


def _normalized(conversion: Conversion, factors: Array, frames: Array) -> Array:
    g = conversion.geometry
    pixels = frames.reshape(g.n, -1, g.c)
    planes = np.empty((g.n, g.c, g.h * g.w), np.float32)
    for channel, source in enumerate(conversion.image):
        np.subtract(pixels[..., source], factors[MEANS + channel], out=planes[:, channel], dtype=np.float32)
        planes[:, channel] *= factors[GAINS + channel]
    return planes


def _cast(values: Array, target: str, scale: np.float32) -> Array:
    if values.dtype == target:
        return values
    if values.dtype == np.int8:
        values = np.multiply(values, scale, dtype=np.float32)
    elif target == "int8":
        values = np.divide(values, scale, dtype=np.float32)
        np.rint(values, out=values)
        np.clip(values, -128, 127, out=values)
        values[np.isnan(values)] = 0
    elif {values.dtype.name, target} == {"float16", "float32"}:
        # Arithmetic makes a signalling NaN quiet, as the hardware's conversions do and NumPy's may not.
        values = np.multiply(values, np.float32(1), dtype=np.float32)
    return values.astype(target, copy=False)


def _matching_views(conversion: Conversion, array: Array, buffer: Array) -> Iterator[tuple[Array, Array]]:
    """Parts of an NCHW array, each with the part of the buffer that holds it."""
    g = conversion.geometry
    strides = (g.batch, g.surface, g.itemsize, g.row, g.lanes * g.itemsize)
    device: Array = np.ndarray((g.n, g.groups, g.lanes, g.h, g.w), conversion.device, buffer, strides=strides)
    whole, rest = divmod(g.c, g.lanes)
    if whole:
        yield array[:, : g.c - rest].reshape(g.n, whole, g.lanes, g.h, g.w), device[:, :whole]
    for lane in range(rest):
        yield array[:, whole * g.lanes + lane], device[:, whole, lane]
