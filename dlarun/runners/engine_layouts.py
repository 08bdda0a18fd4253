"""The layouts of an engine's inputs and outputs, as TensorRT reports them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dlarun.errors import FileError, UsageError
from dlarun.layout import Layout

# trt.nptype() fails on current NumPy in older releases.
_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
    "UINT8": "uint8",
}
# An input built as DLA_HWC4 may be reported as CHW4.
_FORMATS = {
    "DLA_LINEAR": "dla_linear",
    "DLA_HWC4": "dla_hwc4",
    "CHW4": "dla_hwc4",
    "CHW16": "chw16",
    "CHW32": "chw32",
}


def tensor_names(engine: Any, mode: str) -> list[str]:
    names = (engine.get_tensor_name(index) for index in range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name).name == mode]


def fix_shapes(engine: Any, context: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """An open batch is 1 unless `shapes` says otherwise; any other open dimension has to be given."""
    inputs = tensor_names(engine, "INPUT")
    given = {
        inputs[0] if not name and len(inputs) == 1 else name: tuple(dims) for name, dims in shapes.items()
    }
    if unknown := given.keys() - set(inputs):
        raise UsageError(f"--shape names {sorted(unknown)}, but the engine's inputs are {inputs}.")
    for name in inputs:
        built = tuple(engine.get_tensor_shape(name))
        shape = given.get(name) or tuple(
            1 if axis == 0 and size < 0 else size for axis, size in enumerate(built)
        )
        if min(shape, default=0) < 0:
            raise UsageError(
                f"Input {name!r} has open dimensions, {built}. Fix them with --shape {name}=NxCxHxW."
            )
        if min(built, default=0) >= 0:
            if shape != built:
                raise UsageError(
                    f"Input {name!r} was built as {built}, not {shape}. Rebuild, or drop --shape."
                )
        elif not context.set_input_shape(name, shape):
            low, _, high = map(tuple, engine.get_tensor_profile_shape(name, 0))
            raise UsageError(
                f"Input {name!r} takes {low} to {high}, not {shape}. Give a --shape in that range."
            )


def reported_layout(engine: Any, context: Any, name: str, scale: float | None, row_alignment: int) -> Layout:
    shape = tuple(context.get_tensor_shape(name))
    type_name, format_name = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name).name
    refusal = f"The engine's tensor {name!r} is {type_name} {format_name} {shape}"
    if min(shape, default=0) < 0 or engine.get_tensor_location(name).name != "DEVICE":
        raise FileError(
            f"{refusal}: a shape, or of a size that depends on the data. Export it with a fixed size."
        )
    if type_name not in _TYPES or format_name not in (*_FORMATS, "LINEAR"):
        raise FileError(f"{refusal}, which dlarun cannot pack. Rebuild it with linear or DLA formats.")
    dtype = _TYPES[type_name]
    scale = scale if dtype == "int8" else None
    if format_name == "LINEAR":
        return Layout(shape, dtype, "linear", scale)
    try:
        formula = Layout(shape, dtype, _FORMATS[format_name], scale, row_alignment=row_alignment)
        # Strides count whole vectors. Formats with no vectorised axis may report -1 components.
        vectorised = engine.get_tensor_vectorized_dim(name) >= 0
        components = max(1, engine.get_tensor_components_per_element(name)) if vectorised else 1
        item = np.dtype(dtype).itemsize
        batch, surface, row, pixel = (
            stride * components * item for stride in context.get_tensor_strides(name)
        )
        if pixel != formula.lanes * item and shape[3] > 1:
            raise UsageError(f"Its pixels are {pixel} bytes apart, not {formula.lanes * item}.")
        if formula.geometry.groups == 1:  # never stepped along, so the report need not mean anything
            surface = shape[2] * row
        reported = formula.replace(strides=(batch if shape[0] > 1 else 0, surface, row))
        return reported.replace(nbytes=max(reported.nbytes, formula.nbytes))
    except UsageError as error:
        raise FileError(f"{refusal}, which dlarun cannot pack. {error}") from error
