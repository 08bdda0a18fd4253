"""The TensorRT runtime: the `tensorrt`, `gpu` and `fallback` backends."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from dlarun.board.libraries import Emulate, libraries
from dlarun.builder.bundle import Artifact
from dlarun.errors import DeviceError, FileError
from dlarun.layout import Layout, code_cache
from dlarun.native import tensorrt
from dlarun.runners.cuda_backend import CudaBackend
from dlarun.runners.cuda_memory import SHARED_MODES
from dlarun.runners.engine_layouts import fix_shapes, reported_layout, tensor_names
from dlarun.runners.request import Background, Request
from dlarun.storage import StrPath


def _deserialize(trt: Any, runtime: Any, plan: bytes | memoryview, path: StrPath) -> Any:
    logger = tensorrt.logger(trt)
    logger.take()
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None and hasattr(trt, "init_libnvinfer_plugins"):  # slow, and seldom needed
        trt.init_libnvinfer_plugins(logger, "")
        engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise FileError(
            f"{tensorrt.release(trt)} cannot load {path}: {tensorrt.first_errors(logger.take())} "
            "An engine runs only on the release and device that built it: rebuild it here."
        )
    return engine


def describe_engine(path: StrPath, emulate: Emulate = None) -> str:
    """The inspector's JSON for an engine file."""
    from dlarun.builder.bare import wrap

    machine, bundle = libraries(emulate), wrap(path)
    backend = bundle.backends[0]
    artifact = bundle.describe(backend)
    trt = machine.tensorrt_to_inspect(backend, path, artifact.emulated)
    engine = _deserialize(trt, trt.Runtime(tensorrt.logger(trt)), artifact.read(), path)
    return str(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))


class EngineBackend(CudaBackend):
    def __init__(
        self, request: Request, artifact: Artifact, read: Callable[[], bytes], stack: ExitStack
    ) -> None:
        on_dla, clock = request.backend != "gpu", request.clock
        request.libraries.cuda()
        module = Background(partial(request.libraries.tensorrt, "dla" if on_dla else "gpu"), request.prefetch)
        stack.callback(module.join)
        clock.mark("imports")
        super().__init__(request, stack)
        clock.mark("device")
        self._trt = trt = module.take()
        clock.mark("imports")
        self._logger = tensorrt.logger(trt)
        self._objects: dict[str, Any] = {}
        stack.callback(self._destroy)
        self._objects["runtime"] = runtime = trt.Runtime(self._logger)
        if on_dla:
            request.libraries.require_core(request.core, runtime.num_DLA_cores, tensorrt.release(trt))
            runtime.DLA_core = request.core  # an engine runs on the core that is set when it is loaded
        clock.mark("runtime")
        plan = read()
        clock.mark("read")
        self._objects["engine"] = _deserialize(trt, runtime, plan, artifact.path)
        clock.mark("load")
        save_kernels = self._create_context(artifact.checksum or zlib.crc32(plan))
        del plan, runtime
        fix_shapes(self._objects["engine"], self._objects["context"], artifact.shapes)
        self.inputs, self.outputs = self._layouts("INPUT", artifact), self._layouts("OUTPUT", artifact)
        clock.mark("context")

        self.bind_buffers()
        stack.callback(self._destroy)  # a DLA context lets go of its buffers before they are freed
        self._stream_handle = int(self.stream)
        self.graphs = request.graph and not on_dla
        try:
            for name, address in self.addresses.items():
                if not self._objects["context"].set_tensor_address(name, address):
                    raise self._error("set_tensor_address")
            # TensorRT finishes setting up in its first run, which therefore cannot be captured.
            if self.graphs or save_kernels or self.memory in SHARED_MODES:
                self.first_run()
        except DeviceError as error:
            if not on_dla or self.memory not in SHARED_MODES:
                raise
            raise self.unsupported_memory(error) from error
        if save_kernels:
            code_cache.store(save_kernels, bytes(self._objects["kernels"].serialize()))
        self.slot.prepare()
        clock.mark("buffers")

    def _create_context(self, checksum: int) -> str | None:
        """TensorRT-RTX compiles kernels here. Returns their cache key, if they are not cached yet."""
        objects, missing = self._objects, None
        if self.request.runtime_cache and hasattr(self._trt, "IRuntimeCache"):
            objects["config"] = config = objects["engine"].create_runtime_config()
            objects["kernels"] = kernels = config.create_runtime_cache()
            key = f"{tensorrt.release(self._trt)} {self.request.libraries.stack('gpu')} engine {checksum}"
            kept = code_cache.load(key)
            missing = None if kept and kernels.deserialize(kept) else key
            config.set_runtime_cache(kernels)
            objects["context"] = objects["engine"].create_execution_context(config)
        else:
            objects["context"] = objects["engine"].create_execution_context()
        if objects["context"] is None:
            raise self._error("create_execution_context")
        return missing

    def _layouts(self, mode: str, artifact: Artifact) -> dict[str, Layout]:
        engine, context = self._objects["engine"], self._objects["context"]
        alignment = 32 if artifact.soc == "xavier" else 64
        return {
            name: reported_layout(engine, context, name, artifact.scale(name), alignment)
            for name in tensor_names(engine, mode)
        }

    def _destroy(self) -> None:
        while self._objects:
            self._objects.popitem()  # last made, first destroyed

    def _error(self, call: str) -> DeviceError:
        return DeviceError(f"TensorRT's {call} failed: {tensorrt.first_errors(self._logger.take())}", call)

    def enqueue(self) -> None:
        if not self._objects["context"].execute_async_v3(self._stream_handle):
            raise self._error("execute_async_v3")

    def layer_times(self, iterations: int) -> list[dict[str, Any]]:
        """A whole DLA subgraph is one entry. TensorRT cannot detach a profiler, so later runs stay slower."""
        totals: dict[str, float] = defaultdict(float)
        base = self._trt.IProfiler

        class Profiler(base):  # type: ignore[misc, valid-type]
            def __init__(self) -> None:
                base.__init__(self)

            def report_layer_time(self, layer_name: str, ms: float) -> None:
                totals[layer_name] += ms

        self.first_run()
        self._objects["context"].profiler = self._profiler = Profiler()
        self.graphs = False
        for _ in range(iterations):
            self.first_run()
        return [{"name": name, "ms": ms / iterations} for name, ms in totals.items()]
