"""The NvSciSync object that the DLA signals at the end of a task.

No start fence is needed: the CPU has finished writing before it submits.
"""

from contextlib import ExitStack
from ctypes import addressof, byref, c_uint64, c_void_p
from time import monotonic

from dlarun.errors import DeviceError, Unavailable
from dlarun.native import cudla as abi
from dlarun.native import nvsci as sci
from dlarun.runners.loadables import LoadedModule
from dlarun.runners.request import Request

CLEARED = bytes(sci.FENCE_BYTES)
_UPDATE = "NvSciSyncFenceUpdateFence"
_GRACE_S = 1.0  # lets cuDLA's own timeout, which says more, come first
# JetPack 6.2 cannot allocate an ordinary object beside a CUDA context; older cuDLA cannot import some.
_TRY_DETERMINISTIC = (("NvSciSyncObjAlloc", 0x32), ("cudlaImportExternalSemaphore", abi.INVALID_PARAM))


class DoneFence:
    def __init__(self, request: Request, module: LoadedModule, sync_module: int, stack: ExitStack) -> None:
        self.nvsci = nvsci = request.libraries.nvsci()
        self._module, self._sync_module = module, sync_module
        self._timeout_s = request.timeout_s + _GRACE_S
        context = nvsci.create("NvSciSyncCpuWaitContextAlloc", sync_module)
        stack.callback(nvsci.call, "NvSciSyncCpuWaitContextFree", context)
        self.deterministic = request.fences == "deterministic"
        if self.deterministic and not nvsci.has(_UPDATE):
            raise Unavailable(
                f"Deterministic fences need {_UPDATE}, which this NvSciSync lacks. Use ordinary ones."
            )
        try:
            source, pointer = self._create(stack)
        except DeviceError as error:
            retry = request.fences == "auto" and (error.call, error.status) in _TRY_DETERMINISTIC
            if not (retry and nvsci.has(_UPDATE)):
                raise
            self.deterministic = True
            source, pointer = self._create(stack)

        self.bytes = bytearray(CLEARED)
        self._fence = (c_uint64 * (sci.FENCE_BYTES // 8)).from_buffer(self.bytes)
        address = addressof(self._fence)
        self._pointer = c_void_p(pointer)
        self._entry = abi.CudlaFence(address, abi.NVSCISYNC_FENCE)
        self._events = abi.cudlaSignalEvents(addressof(self._pointer), addressof(self._entry), 1)
        self.events = addressof(self._events)

        self.clear = nvsci.bound("NvSciSyncFenceClear", address)
        stack.callback(self.clear)
        self.count = c_uint64(0)  # tasks submitted; a deterministic fence is that number
        if self.deterministic:
            self.update = nvsci.bound(_UPDATE, source, 0, self.count, address)
        patience_us = round(self._timeout_s * 1e6) if request.wait == "block" else 0
        self.wait = nvsci.bound("NvSciSyncFenceWait", address, context, patience_us)
        self.pending = False  # a task may have been submitted and not waited for
        self._spins, self._timed_out = not patience_us, False

    def _create(self, stack: ExitStack) -> tuple[int, int]:
        """The sync object, and cuDLA's pointer for it."""
        nvsci, waiter_attributes = self.nvsci, sci.cpu_waiter_attributes(self.deterministic)
        with ExitStack() as attempt:
            with (
                nvsci.attribute_list("NvSciSync", self._sync_module, {}) as signaller,
                nvsci.attribute_list("NvSciSync", self._sync_module, waiter_attributes) as waiter,
            ):
                self._module.cudla.call("cudlaGetNvSciSyncAttributes", signaller, abi.NVSCISYNC_ATTR_SIGNAL)
                source = nvsci.allocate("NvSciSync", (signaller, waiter))
                attempt.callback(nvsci.call, "NvSciSyncObjFree", source)
            description = abi.cudlaExternalSemaphoreHandleDesc(source)
            pointer = self._module.register(attempt, "cudlaImportExternalSemaphore", byref(description))
            stack.push(attempt.pop_all())
        return source, pointer

    def keep_waiting(self, status: int) -> int:
        """Go on after `wait` returned `status`, while it was only a poll or a signal's interruption."""
        deadline = monotonic() + self._timeout_s
        while (
            status == sci.INTERRUPTED or (status == sci.TIMEOUT and self._spins)
        ) and monotonic() < deadline:
            status = self.wait()
        self._timed_out = status == sci.TIMEOUT
        return status

    def settle(self) -> bool:
        if self.pending and (self._timed_out or self.keep_waiting(self.wait())):
            return False
        self.clear()
        self.pending = False
        return True
