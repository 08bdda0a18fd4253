"""Computes single nodes whose inputs are known ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dlarun.model.protos import subgraphs
from dlarun.ports import Array

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
MEASURES = ("Shape", "Size")  # these need only the shape of their input


def is_foldable(domain: str, op: str) -> bool:
    """Whether constant inputs make the result a constant."""
    return not domain and not op.startswith((*_RANDOM, "If", "Loop", "Scan", "Sequence", "Optional"))


def blank(shape: Sequence[int]) -> Array:
    """Stands in for a tensor of which only the shape is known. It takes no memory."""
    return np.broadcast_to(np.float32(0), shape)


class Evaluator:
    """Runs nodes on ONNX Runtime, with one session for each kind of node."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._sessions: dict[bytes, Any] = {}

    def __call__(self, node: onnx.NodeProto, inputs: Sequence[Array | None]) -> list[Array] | None:
        """The node's results, or None if it cannot be computed here."""
        plain = _without_runtime(node, [x for x in inputs if x is not None])
        if plain is not None:
            return [plain]
        if subgraphs(node):
            return None
        feeds = {f"x{i}": np.asarray(x, order="C") for i, x in enumerate(inputs) if x is not None}
        try:
            results = self._session(node, len(inputs), feeds).run(None, feeds)
        except Exception:  # ONNX Runtime's errors share no base class. The node stays in the graph.
            return None
        return list(results) if all(isinstance(r, np.ndarray) for r in results) else None

    def _session(self, node: onnx.NodeProto, count: int, feeds: dict[str, Array]) -> Any:
        inputs = [f"x{i}" if f"x{i}" in feeds else "" for i in range(count)]
        outputs = [f"y{i}" for i in range(len(node.output))]
        bare = onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
        graph = helper.make_graph(
            [bare],
            "constant",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
                for name, x in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
        )
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", self._opset)])
        key = model.SerializeToString()
        if key not in self._sessions:
            self._sessions[key] = plain_session(key, threads=1)
        return self._sessions[key]


def plain_session(model: bytes, threads: int = 0) -> Any:
    """A session that starts at once and holds little: it runs the graph just as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _without_runtime(node: onnx.NodeProto, inputs: Sequence[Array]) -> Array | None:
    """The nodes that exporters leave everywhere, and those whose result needs no memory."""
    if node.op_type not in ("Identity", "Constant", "ConstantOfShape", *MEASURES):
        return None
    given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type == "Identity":
        return inputs[0]
    if node.op_type == "Shape":
        return np.array(inputs[0].shape[given.get("start") : given.get("end")], np.int64)
    if node.op_type == "Size":
        return np.array(inputs[0].size, np.int64)
    value = numpy_helper.to_array(given["value"]) if "value" in given else None
    if node.op_type == "Constant":
        return value
    if (inputs[0] < 0).any():
        return None
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), inputs[0].tolist())
