"""Open questions that dlarun's own runners, or TensorRT, can answer. Each function has a worker to itself."""

import json
import timeit
from collections.abc import Mapping
from typing import Any

import dlarun
from dlarun.board.libraries import Emulate, libraries
from dlarun.builder.bundle import Bundle
from dlarun.errors import BuildError, DeviceError, Unavailable
from dlarun.measure.checking import make_cases
from dlarun.measure.session import infer_all
from dlarun.native import tensorrt
from dlarun.runners.engines import describe_engine


def run_checked(emulate: Emulate, path: str, options: Mapping[str, Any]) -> str:
    """Open the bundle with these options of `dlarun.open`, and judge its outputs against ONNX Runtime's."""
    bundle = Bundle.load(path)
    if problem := bundle.failures.get(options["backend"]):
        raise BuildError(problem)
    cases = make_cases(bundle, emulate=emulate)
    judgement = cases.judge(infer_all(path, {**options, "emulate": emulate}, cases.inputs))
    if not judgement.valid:
        raise DeviceError(f"It ran, but is not valid: {judgement.reason}.")
    return "valid"


def beside_cuda(emulate: Emulate, path: str, options: Mapping[str, Any]) -> str:
    libraries(emulate).cuda().retain()
    return run_checked(emulate, path, options)


def cache_speed(emulate: Emulate, path: str) -> str:
    if libraries(emulate).emulated("standalone"):
        raise Unavailable("Emulated buffers say nothing of a board's speed.")
    rates = []
    for memory in ("cached", "uncached"):
        with dlarun.open(path, "standalone", memory=memory) as runner:
            (output,) = runner.outputs.values()
            seconds = min(timeit.repeat(output.copy, runner.run, number=1, repeat=9))
            rates.append(f"{output.nbytes / seconds / 1e6:.0f} MB/s {memory}")
    return ", ".join(rates)


def reported_layouts(emulate: Emulate, path: str) -> list[dict[str, Any]]:
    """What the TensorRT runtime says of each input and output, in its own words and units."""
    libraries(emulate).cuda().retain()
    trt = libraries(emulate).tensorrt("dla")
    runtime = trt.Runtime(tensorrt.logger(trt))
    engine = runtime.deserialize_cuda_engine(Bundle.load(path).describe("tensorrt").read())
    context = engine and engine.create_execution_context()
    if not context:
        raise DeviceError(f"The engine does not load: {tensorrt.first_errors(tensorrt.logger(trt).take())}")
    return [
        {
            "name": name,
            "shape": list(context.get_tensor_shape(name)),
            "dtype": engine.get_tensor_dtype(name).name,
            "format": engine.get_tensor_format(name).name,
            "strides": list(context.get_tensor_strides(name)),
            "vectorized_dim": engine.get_tensor_vectorized_dim(name),
            "components": engine.get_tensor_components_per_element(name),
        }
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
    ]


def inspector_layers(emulate: Emulate, path: str) -> Any:
    libraries(emulate).cuda().retain()
    return json.loads(describe_engine(Bundle.load(path).artifact("tensorrt"), emulate), strict=False)[
        "Layers"
    ]


def typing_mode(emulate: Emulate) -> str:
    trt = libraries(emulate).tensorrt("dla")
    how = "a Q/DQ graph" if tensorrt.strongly_typed(trt) else "dynamic ranges"
    return f"{tensorrt.release(trt)} takes INT8 as {how}"
