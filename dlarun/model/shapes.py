"""Shape inference that also sees through the shape arithmetic which exporters write."""

import math

import onnx
from onnx import helper, numpy_helper, shape_inference

from dlarun.errors import FileError
from dlarun.model.evaluate import MEASURES, Evaluator, blank, is_foldable
from dlarun.model.protos import SMALL, opset_of, reads, static_shape, weightless
from dlarun.ports import Array


def infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fill in the type and shape of every tensor, in place. Returns the same model.

    What the file declares counts only where nothing can be inferred, as after a plugin or a loop.
    """
    graph = model.graph
    declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    bare = weightless(model)
    del bare.graph.output[:]
    try:
        inferred = shape_inference.infer_shapes(bare).graph.value_info
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise FileError(f"The model is not valid ONNX: {error}. Export it again.") from error
    types = {value.name: value.type for value in (*inferred, *graph.input)}
    types.update((t.name, helper.make_tensor_type_proto(t.data_type, t.dims)) for t in graph.initializer)
    results = [name for node in graph.node for name in node.output if name]
    if not all(name in types and static_shape(types[name]) is not None for name in results):
        _Completion(bare, types, declared).run()
    if any(_drop_idle_ceiling(node, types) for node in graph.node):
        return infer_shapes(model)  # what follows that pool was inferred too large

    outputs = {value.name for value in graph.output}
    found = [helper.make_value_info(n, types[n]) for n in results if n in types and n not in outputs]
    for value in graph.output:
        if value.name in types and types[value.name] is not value.type:
            value.type.CopyFrom(types[value.name])
    del graph.value_info[:]
    graph.value_info.extend(found)
    return model


def _drop_idle_ceiling(node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> bool:
    """Round a pool's size down where rounding up only adds a window that starts in the padding.

    ONNX's inference counts that window until opset 22, but PyTorch and ONNX Runtime never compute it.
    """
    given = {a.name: a for a in node.attribute} if node.op_type.endswith("Pool") else {}
    if "ceil_mode" not in given or not given["ceil_mode"].i or node.input[0] not in types:
        return False
    sizes = (static_shape(types[node.input[0]]) or ())[2:]
    kernels, strides, dilations, pads = (
        given[name].ints if name in given else [default] * 2 * len(sizes)
        for name, default in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 0))
    )
    extra_starts = []  # of the window that rounding up adds, from the end of the data
    for axis, size in enumerate(sizes):
        slack = size + pads[axis] + pads[axis + len(sizes)] - (kernels[axis] - 1) * dilations[axis] - 1
        if slack % strides[axis]:
            extra_starts.append((slack // strides[axis] + 1) * strides[axis] - pads[axis] - size)
    if not extra_starts or min(extra_starts) < 0:
        return False
    given["ceil_mode"].i = 0
    return True


class _Completion:
    """One pass over the nodes that computes small constants and infers what was left open."""

    def __init__(
        self, model: onnx.ModelProto, types: dict[str, onnx.TypeProto], declared: dict[str, onnx.TypeProto]
    ) -> None:
        self.model, self.types, self.declared = model, types, declared
        self.values: dict[str, Array] = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
        self.versions = {entry.domain: entry.version for entry in model.opset_import}
        self.evaluate = Evaluator(opset_of(model))

    def run(self) -> None:
        for node in self.model.graph.node:
            open_outputs = [name for name in node.output if name and self.shape(name) is None]
            if open_outputs:
                self.types.update((n, t) for n, t in self.infer(node).items() if t.WhichOneof("value"))
            for name in open_outputs:
                stated = self.declared.get(name)
                if self.shape(name) is None and stated is not None and stated.WhichOneof("value"):
                    self.types[name] = stated
            self.compute(node)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return static_shape(self.types[name]) if name in self.types else None

    def infer(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        needed = reads(node)
        if node.domain not in self.versions or not all(name in self.types for name in needed):
            return {}
        try:
            return shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.versions[node.domain], node.domain),
                node,
                {name: self.types[name] for name in needed},
                {n: numpy_helper.from_array(self.values[n], n) for n in node.input if n in self.values},
                opset_imports=list(self.model.opset_import),
            )
        except onnx.defs.SchemaError:
            return {}
        except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            shapes = ", ".join(str(self.shape(name)) for name in node.input if name)
            raise FileError(
                f"Layer '{node.name}' ({node.op_type}) does not accept its inputs {shapes}: {error}. "
                "Check --shape, or export the model again."
            ) from error

    def compute(self, node: onnx.NodeProto) -> None:
        shapes = [self.shape(name) for name in node.output]
        if not is_foldable(node.domain, node.op_type) or any(s and math.prod(s) > SMALL for s in shapes):
            return
        inputs: list[Array | None]
        if node.op_type in MEASURES and (shape := self.shape(node.input[0])) is not None:
            inputs = [blank(shape)]
        elif all(name in self.values for name in node.input if name):
            inputs = [self.values.get(name) for name in node.input]
        else:
            return
        for name, value in zip(node.output, self.evaluate(node, inputs) or (), strict=False):
            if name and value.size <= SMALL:
                self.values[name] = value
                kind = helper.np_dtype_to_tensor_dtype(value.dtype)
                self.types[name] = helper.make_tensor_type_proto(kind, value.shape)
