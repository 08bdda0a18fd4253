"""cuDLA with NvSciBuf memory and NvSciSync fences. Nothing here touches CUDA."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import byref
from functools import partial
from typing import Any

from dlarun.builder.bundle import Artifact
from dlarun.errors import DeviceError, Unavailable
from dlarun.native import cudla as abi
from dlarun.native.nvsci import buffer_attributes
from dlarun.runners.backend import POISON, Backend, Slot
from dlarun.runners.blocks import Block
from dlarun.runners.coherence import cache_is_coherent
from dlarun.runners.fences import CLEARED, DoneFence
from dlarun.runners.loadables import LoadedModule, Task
from dlarun.runners.request import Request

_FLUSH = "NvSciBufObjFlushCpuCacheRange"


class Standalone(Backend):
    def __init__(
        self, request: Request, artifact: Artifact, read: Callable[[], bytes], stack: ExitStack
    ) -> None:
        self.request, self.stack = request, stack
        self.nvsci = nvsci = request.libraries.nvsci()
        request.clock.mark("imports")
        self.module = LoadedModule(request, abi.STANDALONE, artifact, read, stack)
        self.inputs, self.outputs = self.module.inputs, self.module.outputs
        self.buffer_module = nvsci.create("NvSciBufModuleOpen")
        stack.callback(nvsci.call, "NvSciBufModuleClose", self.buffer_module)
        self.sync_module = nvsci.create("NvSciSyncModuleOpen")
        stack.callback(nvsci.call, "NvSciSyncModuleClose", self.sync_module)
        self._cached = request.memory != "uncached" and self._may_cache()
        self.slot = slot = self.extra_slot()
        fences = "deterministic" if slot.done.deterministic else "ordinary"
        self.info = {"memory": "cached" if self._cached else "uncached", "graph": False, "fences": fences}
        request.clock.mark("buffers")

    def _may_cache(self) -> bool:
        coherent = self.nvsci.has(_FLUSH) and cache_is_coherent(
            self, partial(StandaloneSlot, self), self.request.libraries.stack("dla")
        )
        if self.request.memory != "cached":
            return bool(coherent)
        if coherent is False:
            raise Unavailable(
                "Cached NvSci buffers are not coherent with this board's DLA. Use uncached ones."
            )
        return True

    def extra_slot(self) -> "StandaloneSlot":
        return StandaloneSlot(self, self.stack, self._cached)

    def layer_times(self, iterations: int) -> list[dict[str, Any]]:
        from dlarun.runners.layer_statistics import profile, statistics_sizes

        with ExitStack() as stack:
            slot = StandaloneSlot(self, stack, False, statistics_sizes(self.module))
            stack.callback(slot.settle)
            return profile(self.module, slot.run, slot.statistics, iterations, self.request.core)


class StandaloneSlot(Slot):
    def __init__(
        self, backend: Standalone, stack: ExitStack, cached: bool, statistics: Sequence[int] = ()
    ) -> None:
        module, self._nvsci = backend.module, backend.nvsci
        self._cudla = module.cudla
        self._input_flushes: list[Callable[[], int]] = []
        self._output_flushes: list[Callable[[], int]] = []
        pointers = []

        def allocate(nbytes: int, flushes: list[Callable[[], int]], flags: int = 0) -> Block:
            nvsci = self._nvsci
            with nvsci.attribute_list(
                "NvSciBuf", backend.buffer_module, buffer_attributes(nbytes, cached)
            ) as one:
                handle = nvsci.allocate("NvSciBuf", [one])
            free = partial(nvsci.call, "NvSciBufObjFree", handle)
            try:
                block = Block(nvsci.create("NvSciBufObjGetCpuPtr", handle), nbytes, free)
            except BaseException:
                free()
                raise
            stack.callback(block.close)
            description = abi.cudlaExternalMemoryHandleDesc(handle, nbytes)
            pointers.append(
                module.register(stack, "cudlaImportExternalMemory", byref(description), flags=flags)
            )
            block.array.fill(0)
            if cached:
                flushes.append(nvsci.bound(_FLUSH, handle, 0, nbytes))
                self._flush(flushes[-1:])
            return block

        self.inputs = {name: allocate(one.nbytes, self._input_flushes) for name, one in module.inputs.items()}
        self.outputs = {
            name: allocate(one.nbytes, self._output_flushes) for name, one in module.outputs.items()
        }
        self.statistics = [allocate(size, self._output_flushes, abi.TASK_STATISTICS) for size in statistics]
        self.done = DoneFence(backend.request, module, backend.sync_module, stack)
        self._task = Task(module, pointers, self.done.events)
        self._submit_task = module.cudla.bound("cudlaSubmitTask", *self._task.arguments, None, 0)
        self._last_error = module.cudla.bound("cudlaGetLastError", module.device)

    def _flush(self, flushes: Sequence[Callable[[], int]]) -> None:
        for flush in flushes:
            if status := flush():
                raise self._nvsci.error(_FLUSH, status)

    def copy_in(self) -> None:
        self._flush(self._input_flushes)

    def copy_out(self) -> None:
        self._flush(self._output_flushes)

    def submit(self) -> None:
        done = self.done
        done.pending = True
        if done.deterministic:
            done.count.value += 1
            if status := done.update():
                done.clear()
                raise self._nvsci.error("NvSciSyncFenceUpdateFence", status)
        if status := self._submit_task():
            done.clear()
            raise self._cudla.error("cudlaSubmitTask", status)
        if done.bytes == CLEARED:  # waiting on it would succeed at once, and look like a very fast task
            raise DeviceError(
                'cudlaSubmitTask filled no fence. Try fences="deterministic".', "cudlaSubmitTask"
            )

    def wait(self) -> None:
        done = self.done
        if status := done.wait():
            status = done.keep_waiting(status)
        if not status:
            if not done.deterministic:
                done.clear()
            done.pending = False
        if fault := self._last_error():  # a good fence says nothing about the task
            raise self._cudla.error("cudlaGetLastError", fault)
        if status:
            raise self._nvsci.error("NvSciSyncFenceWait", status)

    def start(self) -> None:
        self.copy_in()
        self.submit()

    def finish(self) -> None:
        self.wait()
        self.copy_out()

    def settle(self) -> bool:
        return self.done.settle()

    def poison(self) -> None:
        for block in self.outputs.values():
            block.array.fill(POISON)
        self.copy_out()
