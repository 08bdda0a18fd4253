"""Whether a loadable's or engine's inputs and outputs are those of a model."""

from collections.abc import Sequence

from dlarun.formats.tensor import Tensor, holds
from dlarun.ports import Port

# A build may narrow a model's types. It does not turn integers into floats.
_BUILT_AS = {
    "float64": ("float32", "float16", "int8"),
    "float32": ("float16", "int8"),
    "float16": ("float32", "int8"),
    "int64": ("int32",),
}


def as_ports(tensors: Sequence[Tensor], model: Sequence[Port] = ()) -> list[Port]:
    """Descriptors as ports. An image with a fourth, padding channel takes the shape that `model` gives it."""
    shapes = {port.name: port.shape for port in model}
    ports = []
    for tensor in tensors:
        shape = shapes.get(tensor.onnx_name, tensor.shape)
        ports.append(Port(tensor.onnx_name, shape if holds(tensor, shape) else tensor.shape, tensor.dtype))
    return ports


def mismatches(role: str, built: Sequence[Port], model: Sequence[Port]) -> list[str]:
    """How the file's ports differ from the model's, in any order. `role` is "input" or "output"."""
    wanted, names = {port.name: port for port in model}, {port.name for port in built}
    problems = [f"the model's {role} {name!r} is not in the file" for name in wanted if name not in names]
    for name, shape, dtype in built:
        if (port := wanted.get(name)) is None:
            problems.append(f"the file's {role} {name!r} is not in the model")
            continue
        if _trimmed(shape) != _trimmed(port.shape):
            problems.append(f"{role} {name!r} has shape {shape} in the file, but {port.shape} in the model")
        if dtype != port.dtype and dtype not in _BUILT_AS.get(port.dtype, ()):
            problems.append(f"{role} {name!r} is {dtype} in the file, but {port.dtype} in the model")
    return problems


def _trimmed(shape: Sequence[int]) -> list[int]:
    """The DLA has only rank 4, and holds (1, 1000) as (1, 1000, 1, 1). Ones at the ends move no element."""
    sized = [axis for axis, size in enumerate(shape) if size != 1]
    return list(shape[sized[0] : sized[-1] + 1]) if sized else []
