"""Turns the graph that the rewrites leave into a valid model."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from dlarun.model.protos import Names


def write_model(model: ir.Model, output_names: Sequence[str], kept_names: Sequence[str]) -> onnx.ModelProto:
    """Settle names, register constants and serialise. The graph's outputs are the model's, then the kept.

    The graph gives up its weights on the way, so that no second copy outlives the call.
    """
    graph = model.graph
    inputs = {value.name or "": value for value in graph.inputs}
    named = dict(inputs)
    settled = set(inputs.values())
    for index, name in enumerate((*output_names, *kept_names)):
        value = graph.outputs[index]
        if named.get(name) is value:
            continue
        if value in settled or value.producer() is None:  # one tensor cannot have two names
            copy = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=f"{name}/dla_copy"))
            graph.outputs[index] = value = copy
        value.name, named[name] = name, value
        settled.add(value)
    for _ in kept_names:
        graph.outputs.pop()

    inner = [v for body in graph.subgraphs() for v in (*body.inputs, *body.initializers.values())]
    inner += [v for body in graph.subgraphs() for node in body for v in node.outputs]
    settled.update(inner)
    names = Names({*named, *(value.name or "" for value in inner)})
    for value in (value for node in graph for value in node.outputs):
        if value.name and value not in settled:
            value.name = names.claim(value.name)
    read = dict.fromkeys(value for node in graph.all_nodes() for value in node.inputs)
    constants = [v for v in read if v is not None and v.producer() is None and v not in settled]
    for value in constants:
        value.name = names.claim(value.name or "constant")
    layers = Names()
    for node in graph:
        node.name = layers.claim(node.name or node.op_type)

    result = ir.serde.serialize_model(model)
    for value in constants:
        assert value.const_value is not None
        tensor = result.graph.initializer.add()
        ir.serde.serialize_tensor_into(tensor, value.const_value)
        tensor.name, value.const_value = value.name or "", None
    return result
