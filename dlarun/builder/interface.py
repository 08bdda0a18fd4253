"""Matches a loadable's tensor descriptors to the model's tensors."""

from collections.abc import Mapping, Sequence

from dlarun.errors import FileError
from dlarun.formats.tensor import Tensor, holds, to_layout
from dlarun.layout import Layout

_LONGEST_REPORTED_NAME = 77  # bytes: cuDLA cuts names at 80, perhaps inside a character


def _is_named(tensor: Tensor, name: str) -> bool:
    cut = len(tensor.name.encode()) >= _LONGEST_REPORTED_NAME and f"{name}'".startswith(tensor.name)
    return cut or name in (tensor.onnx_name, tensor.name)


def match_layouts(tensors: Sequence[Tensor], expected: Mapping[str, Layout]) -> dict[str, Layout]:
    """Layouts by the model's names, in binding order. The reported strides overrule the expected ones."""
    left, found = dict(expected), {}
    for tensor in tensors:
        fitting = [
            name for name, one in left.items() if holds(tensor, one.shape) and tensor.dtype == one.dtype
        ]
        exact = [name for name in fitting if name == tensor.onnx_name]
        named = exact or [name for name in fitting if _is_named(tensor, name)]
        if not named and not (fitting and len(expected) == 1):
            known = ", ".join(f"{name!r} {one.dtype} {one.shape}" for name, one in expected.items())
            raise FileError(
                f"The loadable's tensor {tensor.onnx_name!r} ({tensor.dtype} {tensor.shape}) is none of the "
                f"model's: {known}. Rebuild the loadable from this model."
            )
        name = (named or fitting)[0]
        layout = left.pop(name)
        found[name] = to_layout(tensor, layout.scale, layout.shape)
    if left:
        raise FileError(
            f"The loadable lacks the model's tensor {next(iter(left))!r}. Rebuild it from this model."
        )
    return found
