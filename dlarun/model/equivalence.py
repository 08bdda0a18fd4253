"""Compares a rewritten model with its original on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from dlarun.errors import BuildError
from dlarun.model.evaluate import plain_session
from dlarun.model.inputs import Feeds, random_inputs
from dlarun.model.load import input_ports
from dlarun.model.protos import reads, weightless
from dlarun.ports import Array

# Relative to the size of the values nearby. Exact rewrites differ only in the order of their sums.
TOLERANCE, FP16_TOLERANCE = 1e-3, 3e-2
# These turn a difference in the last bit into another answer. Softmax does so only with huge inputs.
_JUMPY = (
    *(
        "ArgMax",
        "ArgMin",
        "TopK",
        "NonMaxSuppression",
        "Hardmax",
        "Softmax",
        "Floor",
        "Ceil",
        "Round",
        "Sign",
    ),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Cast", "QuantizeLinear"),
)
_RUNNABLE_DOMAINS = ("ai.onnx.ml", "com.microsoft")
_WAY_OUT = "Build with --no-rewrite"


def require_equivalent(original: onnx.ModelProto, rewritten: onnx.ModelProto, is_half: bool = False) -> None:
    """Raise BuildError unless both give the same outputs on two inputs.

    Where a plugin, a random draw or a jump hides an output, the tensors that lead into it are compared.
    """
    twins = {node.name: node for node in rewritten.graph.node}
    pairs = {value.name: value.name for value in original.graph.output}
    watched = [
        node for node in original.graph.node if _is_watched(node) and _is_twin(node, twins.get(node.name))
    ]
    for node in watched:
        twin = twins[node.name]
        pairs = dict(zip((*node.input, *node.output), (*twin.input, *twin.output), strict=False)) | pairs
    feeds = random_inputs(input_ports(original), 2)
    tolerance = FP16_TOLERANCE if is_half else TOLERANCE
    expected, actual = (
        _run(original, pairs, feeds, "original"),
        _run(rewritten, pairs.values(), feeds, "rewritten"),
    )
    names = {node.name for node in watched}

    for want, got in zip(expected, actual, strict=True):
        errors = {n: _error(got[pairs[n]], want[n]) for n in pairs if n in want and pairs[n] in got}
        wrong = {name for name, error in errors.items() if not error <= tolerance}
        excused: set[str] = set()
        for node in original.graph.node:
            jumped = node.name in names and wrong.isdisjoint(node.input) and not wrong.isdisjoint(node.output)
            if jumped and node.op_type == "Softmax":
                jumped = node.input[0] in want and not np.abs(want[node.input[0]]).max() < 1e3
            if jumped or not excused.isdisjoint(reads(node)):
                excused.update(node.output)
        if unexplained := sorted(wrong - excused):
            raise BuildError(
                f"The rewritten model differs from the original at '{unexplained[0]}', by "
                f"{errors[unexplained[0]]:.2g} of its size. {_WAY_OUT}, and please report the model."
            )


def _is_opaque(node: onnx.NodeProto) -> bool:
    if node.domain:
        return node.domain not in _RUNNABLE_DOMAINS
    return not onnx.defs.has(node.op_type) or node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def _is_watched(node: onnx.NodeProto) -> bool:
    return node.op_type in _JUMPY or _is_opaque(node)


def _is_twin(node: onnx.NodeProto, other: onnx.NodeProto | None) -> bool:
    return other is not None and other.op_type == node.op_type and len(other.input) == len(node.input)


def _run(model: onnx.ModelProto, wanted: Iterable[str], inputs: list[Feeds], which: str) -> list[Feeds]:
    """Those of the wanted tensors that can be computed. The weights are fed, so the session copies none."""
    bare = weightless(model)
    hidden: set[str] = set()
    nodes = []
    for node in bare.graph.node:
        if _is_opaque(node) or not hidden.isdisjoint(reads(node)):
            hidden.update(node.output)
        else:
            nodes.append(node)
    known = {name for node in nodes for name in node.output} | {value.name for value in bare.graph.input}
    names = [name for name in dict.fromkeys(wanted) if name and name in known]
    if not names:
        return [{} for _ in inputs]
    del bare.graph.node[:], bare.graph.output[:]
    bare.graph.node.extend(nodes)
    bare.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    fed = {value.name for value in bare.graph.input}
    weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in fed}
    ports = input_ports(model)
    try:
        session = plain_session(bare.SerializeToString())
        runs = []
        for feeds in inputs:
            given = {p.name: feeds[p.name].reshape(p.shape).astype(p.dtype, copy=False) for p in ports}
            runs.append(dict(zip(names, session.run(names, weights | given), strict=True)))
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BuildError(
            f"The rewrites cannot be checked, because ONNX Runtime cannot run the {which} model: "
            f"{error}. {_WAY_OUT}."
        ) from error
    return runs


def _error(actual: Array, expected: Array) -> float:
    """The worst difference, each measured against the quietest row or column that it lies in."""
    if not isinstance(expected, np.ndarray) or expected.dtype.kind not in "fiub":
        return 0.0
    if actual.size != expected.size:
        return np.inf
    actual, expected = actual.reshape(expected.shape).astype(np.float32), expected.astype(np.float32)
    finite = np.isfinite(expected)
    if not finite.any():
        return 0.0
    size = np.where(finite, np.abs(expected), 0)
    scale = np.full_like(size, size.max())
    for axis in range(size.ndim):
        others = tuple(other for other in range(size.ndim) if other != axis)
        scale = np.minimum(scale, size.max(others, keepdims=True))
    floor = 0.01 * size.max() + 1e-30
    return float((np.abs(actual[finite] - expected[finite]) / np.maximum(scale, floor)[finite]).max())
