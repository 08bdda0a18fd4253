"""NvSciSync: counters that one side advances, and fences that name a count."""

import threading
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from dlarun.emulator.abi import export, read, require, write
from dlarun.emulator.machine import Machine, Status, panic
from dlarun.emulator.nvsci import BAD_PARAMETER, AttributeList, Module, NvSciLibrary

CPU_ACCESS, PERMISSION, _CPU_PERMISSION, _DETERMINISTIC = 1, 2, 3, 6
WAIT, SIGNAL = 1, 2
_NOT_SUPPORTED, _RESOURCE_ERROR, _OVERFLOW, _TIMEOUT, _BUSY = 0x11, 0x32, 0x103, 0x200, 0x202
_CLEARED_FENCE = 0x2000002


class SyncObject:
    def __init__(self, attributes: AttributeList) -> None:
        self.module = attributes.module
        self.cpu_may = attributes.number(_CPU_PERMISSION)
        self.deterministic = bool(attributes.number(_DETERMINISTIC))
        self.promised = 0
        self._value = 0
        self._changed = threading.Condition()

    def signal(self) -> None:
        with self._changed:
            self._value += 1
            self._changed.notify_all()

    def reaches(self, value: int, timeout_s: float | None) -> bool:
        with self._changed:  # even a poll sleeps a little: a spinning caller would starve the DLA of the GIL
            return self._changed.wait_for(lambda: self._value >= value, 1e-5 if timeout_s == 0 else timeout_s)


class Fence(NamedTuple):
    """A filled fence. It keeps its object alive until it is cleared."""

    source: SyncObject
    value: int


class WaitContext:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.in_use = threading.Lock()


def fence_at(machine: Machine, address: int) -> Fence | None:
    """None for a cleared fence."""
    handle, *rest = read(address, "6Q")
    fence = machine.find(handle, Fence)
    if any(rest) or (handle and fence is None):
        panic("a fence was used without being zeroed first, or after a copy of its bytes was cleared")
    return fence


def set_fence(machine: Machine, address: int, fence: Fence | None) -> None:
    if fence_at(machine, address):
        machine.forget(read(address, "Q")[0])
    write(address, "Q40x", machine.register(fence) if fence else 0)


class NvSciSync(NvSciLibrary):
    PREFIX = "NvSciSync"
    KEYS: ClassVar[Mapping[int, Sequence[int]]] = {
        CPU_ACCESS: (1,),
        PERMISSION: (8,),
        4: (1,),
        5: (1,),
        _DETERMINISTIC: (1,),
    }

    def allows(self, attributes: AttributeList, pairs: Mapping[int, bytes]) -> bool:
        return int.from_bytes(pairs.get(PERMISSION, b"\1"), "little") in (WAIT, SIGNAL, WAIT | SIGNAL)

    def merge(self, lists: Sequence[AttributeList], merged: AttributeList) -> bool:
        roles = [one.number(PERMISSION) for one in lists]
        cpu_may = 0
        for one in lists:
            cpu_may |= one.number(PERMISSION) if one.number(CPU_ACCESS) else 0
        merged.put(_CPU_PERMISSION, cpu_may.to_bytes(8, "little"))
        merged.put(_DETERMINISTIC, bytes([any(one.number(_DETERMINISTIC) for one in lists)]))
        return all(roles) and sum(bool(role & SIGNAL) for role in roles) == 1 and any(r & WAIT for r in roles)

    def _filled(self, address: int) -> Fence:
        require(address, BAD_PARAMETER)
        fence = fence_at(self.machine, address)
        if fence is None:
            raise Status(_CLEARED_FENCE)
        return fence

    def _cpu_signalled(self, handle: int) -> SyncObject:
        source = self.get(handle, SyncObject)
        require(source.cpu_may & SIGNAL, BAD_PARAMETER)
        return source

    @export("PP")
    def obj_alloc(self, reconciled: int, out: int) -> None:
        source = SyncObject(self.reconciled(reconciled))
        policy = self.settings.ordinary_fences
        ordinary = policy == "always" or (policy == "without-cuda" and not self.machine.live()["CudaContext"])
        require(source.deterministic or ordinary, _RESOURCE_ERROR)
        self.give(out, source)

    @export("P", void=True)
    def obj_free(self, handle: int) -> None:
        self.release(handle, SyncObject)

    @export("PP")
    def cpu_wait_context_alloc(self, module: int, out: int) -> None:
        self.give(out, WaitContext(self.get(module, Module)))

    @export("P", void=True)
    def cpu_wait_context_free(self, handle: int) -> None:
        self.release(handle, WaitContext)

    @export("PP")
    def obj_generate_fence(self, handle: int, fence: int) -> None:
        source = self._cpu_signalled(handle)
        require(fence, BAD_PARAMETER)
        source.promised += 1
        set_fence(self.machine, fence, Fence(source, source.promised))

    @export("P")
    def obj_signal(self, handle: int) -> None:
        self._cpu_signalled(handle).signal()

    @export("PPq")
    def fence_wait(self, address: int, handle: int, microseconds: int) -> None:
        context = self.get(handle, WaitContext)
        require(address and microseconds >= -1, BAD_PARAMETER)
        fence = fence_at(self.machine, address)
        if fence is None:  # which makes a fence that nobody filled look like a very fast task
            return
        require(fence.source.cpu_may & WAIT and fence.source.module is context.module, BAD_PARAMETER)
        require(not context.in_use.locked(), _BUSY)
        with context.in_use:
            require(
                fence.source.reaches(fence.value, None if microseconds < 0 else microseconds / 1e6), _TIMEOUT
            )

    @export("P", void=True)
    def fence_clear(self, address: int) -> None:
        if address:
            set_fence(self.machine, address, None)

    @export("PP")
    def fence_dup(self, source: int, target: int) -> None:
        require(source and target and source != target, BAD_PARAMETER)
        set_fence(self.machine, target, fence_at(self.machine, source))

    @export("PQQP")
    def fence_update_fence(self, handle: int, identity: int, value: int, address: int) -> None:
        source = self.get(handle, SyncObject)
        require(address and identity == 0 and source.deterministic, BAD_PARAMETER)
        require(value < 1 << 32, _OVERFLOW)
        set_fence(self.machine, address, Fence(source, value))

    @export("PPP")
    def fence_extract_fence(self, address: int, identity: int, value: int) -> None:
        fence = self._filled(address)
        require(identity and value, BAD_PARAMETER)
        write(identity, "Q", 0)
        write(value, "Q", fence.value)

    @export("PP")
    def fence_get_timestamp(self, address: int, out: int) -> None:
        self._filled(address)
        raise Status(_NOT_SUPPORTED)  # the emulator invents no timing
