"""Checks of what callers hand to a Layout. Compiled kernels trust whatever passes these."""

from operator import index
from typing import Any

import numpy as np

from dlarun.errors import UsageError
from dlarun.ports import Array

TYPE_ALIASES = {"fp16": "float16", "fp32": "float32"}
# Inside this range no step of quantising a float32 overflows or underflows.
MIN_SCALE, MAX_SCALE = 1e-30, 1e30
_BYTE = np.dtype(np.uint8)
_type_names: dict[np.dtype[Any], str] = {}  # NumPy takes microseconds to spell a name


def type_name(dtype: Any) -> str:
    if isinstance(dtype, str):
        dtype = TYPE_ALIASES.get(dtype.lower(), dtype.lower())
    try:
        parsed = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.kind not in "biuf":
        raise UsageError(f"{dtype!r} is not a tensor type. Use a NumPy name such as float16 or int8.")
    return _type_names.get(parsed) or _type_names.setdefault(parsed, parsed.name)


def sizes(what: str, values: Any) -> tuple[int, ...]:
    try:
        parsed = tuple(index(value) for value in values)
    except TypeError:
        parsed = (-1,)
    if any(value < 0 for value in parsed):
        raise UsageError(f"A layout's {what} must be whole numbers, none negative, not {values!r}.")
    return parsed


def int8_scale(scale: Any) -> float:
    try:
        value = float(scale)
    except (TypeError, ValueError, OverflowError):
        value = 0
    if not MIN_SCALE <= value <= MAX_SCALE:
        raise UsageError(
            f"An INT8 scale must be a number from {MIN_SCALE} to {MAX_SCALE}, not {scale!r}. "
            "Use the tensor's largest magnitude over 127."
        )
    return value


def shaped_array(what: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Axes of size 1 may be missing or added, since they move no element."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{what} is not an array in host memory: {error}") from error
    if array.shape != shape and [d for d in array.shape if d != 1] != [d for d in shape if d != 1]:
        raise UsageError(f"{what} has shape {array.shape}, but this layout needs {shape}.")
    return array


def flat_bytes(buffer: Any, nbytes: int, *, writable: bool, exact: bool = True) -> Array:
    """The `nbytes` of any contiguous buffer as uint8, without a copy."""
    if type(buffer) is np.ndarray and buffer.dtype is _BYTE and buffer.strides == (1,):
        flat = buffer
    else:
        try:
            if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject:
                raise TypeError("it holds Python objects")
            flat = np.frombuffer(buffer, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise UsageError(
                f"A packed buffer must be contiguous bytes, such as a flat uint8 array: {error}"
            ) from error
    if writable and not flat.flags.writeable:
        raise UsageError("The buffer to pack into is read-only. Pass a writable one.")
    if flat.size == nbytes:
        return flat
    if exact or flat.size < nbytes:
        raise UsageError(
            f"The buffer has {flat.size} bytes, but this layout takes {nbytes}, padding included. "
            "Size it with layout.nbytes."
        )
    return flat[:nbytes]


def per_channel(what: str, value: Any, channels: int) -> Array:
    try:
        values = np.asarray(value, np.float64).ravel()
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.size not in (1, channels) or not np.abs(values).max() <= MAX_SCALE:
        raise UsageError(f"An image's {what} must be one finite number or {channels}, not {value!r}.")
    return values
