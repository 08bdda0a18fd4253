"""Channel splits as convolutions, since slices have failed in builds without GPU fallback."""

from __future__ import annotations

from itertools import accumulate

import numpy as np
import onnx_ir as ir

from dlarun.model.limits import MAX_DIMENSION
from dlarun.model.ops import Op, is_constant, shape_of
from dlarun.model.rewrites.ranks import BINARY, UNARY, lifted_shape
from dlarun.model.rewrites.surgery import Rewrite, Surgery, attributes_of
from dlarun.ports import Array

_LONGEST_ACTIVATION = 8  # layers
_MOST_PARTS = 16  # that a convolution is copied for


def _parts(op: Op) -> list[range] | None:
    """The channels that each output takes, if the layer does nothing else."""
    if op.type not in ("Split", "Slice") or not op.has_constant_arguments or not op.is_static:
        return None
    if op.type == "Slice":
        return [op.slices[1]] if list(op.slices) == [1] else None
    sizes = [shape_of(value)[op.axis()] for value in op.outputs]
    ends = accumulate(sizes)
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)] if op.axis() == 1 else None


def split_by_convolutions(surgery: Surgery, op: Op) -> bool:
    parts, shape = _parts(op), lifted_shape(op.shape)
    if not parts or not all(parts) or shape is None or shape[1] > MAX_DIMENSION:
        return False
    x = op.operands[0]
    readers = x.uses()
    is_few = len(readers) + len(parts) <= _MOST_PARTS and not x.is_graph_output()
    is_only_split = is_few and all(_parts(Op(use.node, op.opset)) for use in readers)
    chain = _chain_from_convolution(surgery, x) if is_only_split and len(op.shape) == 4 else None
    for output, part in zip(op.outputs, parts, strict=True):
        if not output.uses() and not output.is_graph_output():
            continue
        role = f"part{part.start}"
        if chain:
            surgery.replace(output, _narrow_copy(surgery, chain, part, role))
        else:
            picks = np.equal.outer(np.array(part), np.arange(shape[1])).astype(np.float32)
            own_role = role if len(parts) > 1 else ""
            surgery.replace(
                output, surgery.conv(surgery.view(x, shape), picks[..., None, None], role=own_role)
            )
    return True


def _chain_from_convolution(surgery: Surgery, x: ir.Value) -> list[Op] | None:
    """A convolution and its activation's layers, in order, if they compute `x` and nothing else."""
    chain: dict[ir.Value, Op] = {}

    def visit(value: ir.Value, depth: int) -> bool:
        op = surgery.maker(value, "Conv", "BatchNormalization", *UNARY, *BINARY)
        if value in chain:
            return True
        if op is None or op.result != shape_of(x) or depth + len(chain) > _LONGEST_ACTIVATION:
            return False
        if op.type == "Conv":
            usable = op.has_constant_arguments and op.attribute("group", 1) == 1 and not chain
        else:
            usable = all(visit(operand, depth + 1) for operand in op.operands)
        chain[value] = op
        return usable

    if not visit(x, 0):
        return None
    inside = {op.node for op in chain.values()}
    is_shared = any(v.is_graph_output() or not inside.issuperset(v.consumers()) for v in chain if v is not x)
    return None if is_shared else list(chain.values())


def _narrow_copy(surgery: Surgery, chain: list[Op], part: range, role: str) -> ir.Value:
    """The same layers for only some of the channels: no more work than before, and no slice."""
    copies: dict[ir.Value, ir.Value] = {}

    def narrow(op: Op, index: int, value: ir.Value | None) -> ir.Value | Array | None:
        if value is None or not is_constant(value):
            return value and copies.get(value, value)
        axis = 0 if op.type in ("Conv", "BatchNormalization") else len(shape_of(value)) - 3
        is_by_channel = axis >= 0 and shape_of(value)[axis] == op.result[1]
        return op.constant(index).take(part, axis) if is_by_channel else value

    for op in chain:
        inputs = [narrow(op, index, value) for index, value in enumerate(op.inputs)]
        shape = (op.result[0], len(part), *op.result[2:])
        copies[op.outputs[0]] = surgery.add(op.type, inputs, shape, role, like=op, **attributes_of(op))
    return copies[chain[-1].outputs[0]]


REWRITES = [Rewrite("channel splits to convolutions", ("Split", "Slice"), split_by_convolutions)]
