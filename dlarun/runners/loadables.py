"""A loadable on a cuDLA device handle: the part that hybrid and standalone mode share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from ctypes import addressof, c_void_p

from dlarun.builder.bundle import Artifact
from dlarun.builder.interface import match_layouts
from dlarun.layout import Layout
from dlarun.native import cudla as abi
from dlarun.runners.request import Request


class LoadedModule:
    """A handle takes one loadable in its life, so every runner makes its own."""

    def __init__(
        self, request: Request, mode: int, artifact: Artifact, read: Callable[[], bytes], stack: ExitStack
    ):
        self.cudla = cudla = request.libraries.cudla()
        self._stack = stack
        request.libraries.require_core(request.core, cudla.core_count(), "cuDLA")
        self.device = cudla.create("cudlaCreateDevice", request.core, after=(mode,))
        stack.callback(cudla.call, "cudlaDestroyDevice", self.device)
        request.clock.mark("device")
        content = read()
        request.clock.mark("read")
        self.handle = cudla.create(
            "cudlaModuleLoadFromMemory", self.device, content, len(content), after=(0,)
        )
        stack.callback(self._unload, content)
        if cudla.has("cudlaSetTaskTimeoutInMs"):
            milliseconds = min(max(1, round(request.timeout_s * 1000)), abi.MAX_TIMEOUT_MS)
            cudla.call("cudlaSetTaskTimeoutInMs", self.device, milliseconds)
        self.inputs = self._layouts(abi.NUM_INPUT_TENSORS, artifact.inputs)
        self.outputs = self._layouts(abi.NUM_OUTPUT_TENSORS, artifact.outputs)
        request.clock.mark("load")

    def _unload(self, content: bytes) -> None:
        """Holds `content` until now, since cuDLA may not have copied it."""
        self.cudla.call("cudlaModuleUnload", self.handle, 0)

    def _layouts(self, counted_by: int, expected: Mapping[str, Layout]) -> dict[str, Layout]:
        return match_layouts(self.cudla.tensors(self.handle, counted_by), expected)

    def register(self, stack: ExitStack, call: str, *arguments: object, flags: int = 0) -> int:
        """cuDLA's own pointer for some memory. Tasks take this, never the CUDA or CPU address."""
        pointer = self.cudla.create(call, self.device, *arguments, after=(flags,))
        stack.callback(self.cudla.call, "cudlaMemUnregister", self.device, pointer)
        return pointer


class Task:
    """A cudlaTask, with the arrays that it points into. `arguments` start a call to cudlaSubmitTask."""

    def __init__(self, module: LoadedModule, pointers: Sequence[int], signals: int | None = None) -> None:
        """`pointers` are the inputs, then the outputs, then any statistics buffers."""
        count = len(module.inputs)
        self._inputs = (c_void_p * count)(*pointers[:count])
        self._outputs = (c_void_p * (len(pointers) - count))(*pointers[count:])
        self._task = abi.cudlaTask(
            moduleHandle=module.handle,
            inputTensor=addressof(self._inputs),
            numInputTensors=len(self._inputs),
            outputTensor=addressof(self._outputs),
            numOutputTensors=len(self._outputs),
            signalEvents=signals,
        )
        self.arguments = (module.device, addressof(self._task), 1)
