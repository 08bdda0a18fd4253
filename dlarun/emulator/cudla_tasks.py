"""cudlaSubmitTask: reading a task, checking it, and running it behind the caller's back."""

import ctypes
import traceback
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from dlarun.emulator.abi import read, require
from dlarun.emulator.cudla_state import (
    CUDA,
    INVALID_ADDRESS,
    INVALID_MODULE,
    INVALID_PARAM,
    NVSCI,
    UMD,
    UNSUPPORTED,
    Device,
    Module,
    Registration,
)
from dlarun.emulator.machine import TASK_FAILED, Machine, Status
from dlarun.emulator.nvscibuf import BufferObject
from dlarun.emulator.nvscisync import SIGNAL, Fence, SyncObject, fence_at, set_fence
from dlarun.errors import DeviceError

_NOOP, _SKIP_LOCK = 1, 2
_READ_ONLY, _STATISTICS = 1, 2
_END_OF_TASK, _START_OF_TASK = 1, 2
_MAX_FENCES = 29
_PER_THREAD_STREAM = 2


class _Task(NamedTuple):
    module: int
    outputs: int
    output_count: int
    input_count: int
    inputs: int
    waits: int
    signals: int


class _Signal(NamedTuple):
    source: SyncObject
    fence: int
    when: int


def submit(machine: Machine, device: Device, array: int, count: int, stream: int, flags: int) -> None:
    require(array and count and not flags & ~(_NOOP | _SKIP_LOCK), INVALID_PARAM)
    for index in range(count):
        task = _Task(*read(array + 48 * index, "QQIIQQQ"))
        if device.timeline is None:
            _submit_hybrid(machine, device, task, stream, flags)
        else:
            require(not stream, INVALID_PARAM)
            require(bool(task.inputs) == bool(task.outputs) and (task.inputs or count == 1), UNSUPPORTED)
            _submit_standalone(machine, device, task, flags)


def _registration(machine: Machine, device: Device, pointer: int) -> Registration:
    found = machine.find(pointer, Registration)
    if found is None or found.device is not device:
        raise Status(INVALID_ADDRESS)
    return found


def _tensors(machine: Machine, device: Device, task: _Task) -> tuple[Module, list[Registration]]:
    """The module, and the registrations of its inputs and then its outputs."""
    module = machine.find(task.module, Module)
    if module is None or module is not device.module:
        raise Status(INVALID_MODULE)
    address, head = module.source
    require(machine.settings.copies_loadable or ctypes.string_at(address, len(head)) == head, UMD)
    plain = len(module.outputs)
    require(task.input_count == len(module.inputs), INVALID_PARAM)
    require(task.output_count in (plain, plain + len(module.statistics)), INVALID_PARAM)
    pointers = read(task.inputs, f"{task.input_count}Q") + read(task.outputs, f"{task.output_count}Q")
    found = [_registration(machine, device, pointer) for pointer in pointers]
    tensors = (*module.inputs, *module.outputs, *module.statistics)
    for index, (one, tensor) in enumerate(zip(found, tensors, strict=False)):
        is_statistics = index >= task.input_count + plain
        require(one.nbytes >= tensor.size and bool(one.flags & _STATISTICS) == is_statistics, INVALID_ADDRESS)
        require(index < task.input_count or not one.flags & _READ_ONLY, INVALID_ADDRESS)
    return module, found


def _submit_hybrid(machine: Machine, device: Device, task: _Task, stream: int, flags: int) -> None:
    require(task.inputs and task.outputs and not task.waits and not task.signals, UNSUPPORTED)
    require(stream != _PER_THREAD_STREAM and (stream or machine.settings.default_stream), UNSUPPORTED)
    module, tensors = _tensors(machine, device, task)
    try:
        require(not int(machine.cuda.call("cuStreamIsCapturing", stream)), UNSUPPORTED)
        if module.bridge and not flags & _NOOP:
            module.bridge.enqueue(stream, [one.target for one in tensors if isinstance(one.target, int)])
    except DeviceError:
        raise Status(CUDA) from None


def _waits(machine: Machine, device: Device, events: int) -> list[Fence]:
    array, count = read(events, "QI") if events else (0, 0)
    imported = [one.target for one in machine.every(Registration) if one.device is device] if count else []
    fences = []
    for index in range(count):
        address, kind = read(array + 16 * index, "QI")
        require(kind == _END_OF_TASK, UNSUPPORTED)
        require(address, INVALID_PARAM)
        if fence := fence_at(machine, address):
            require(fence.source in imported and fence not in fences, NVSCI)
            fences.append(fence)
    return fences


def _signals(machine: Machine, device: Device, events: int) -> list[_Signal]:
    pointers, fences, count = read(events, "QQI") if events else (0, 0, 0)
    require(not count or (pointers and fences), INVALID_PARAM)
    signals = []
    for index in range(count):
        source = _registration(machine, device, read(pointers + 8 * index, "Q")[0]).target
        if not isinstance(source, SyncObject) or source.cpu_may & SIGNAL:
            raise Status(NVSCI)
        fence, when = read(fences + 16 * index, "QI")
        require(when in (_END_OF_TASK, _START_OF_TASK), UNSUPPORTED)
        require(fence or source.deterministic, INVALID_PARAM)
        signals.append(_Signal(source, fence, when))
    require(sum(not signal.source.deterministic for signal in signals) <= 1, INVALID_PARAM)
    return signals


def _submit_standalone(machine: Machine, device: Device, task: _Task, flags: int) -> None:
    waits, signals = _waits(machine, device, task.waits), _signals(machine, device, task.signals)
    first = [signal.source for signal in signals if signal.when == _START_OF_TASK]
    last = [signal.source for signal in signals if signal.when == _END_OF_TASK]
    require(max(len(waits) + len(first), len(last)) <= _MAX_FENCES, UNSUPPORTED)
    module, tensors = _tensors(machine, device, task) if task.inputs else (None, [])
    for signal in signals:
        signal.source.promised += 1
        if signal.fence:
            set_fence(machine, signal.fence, Fence(signal.source, signal.source.promised))
    if module is None or device.timeline is None:  # events only: they join the next real task
        device.held_waits, device.held_signals = waits, last
        return
    waits, last = device.held_waits + waits, last + device.held_signals
    device.held_waits, device.held_signals = [], []
    if depth := machine.settings.queue_depth:
        device.timeline.wait(device.timeline.queued - depth + 1)
    device.timeline.put(partial(_run, module, [] if flags & _NOOP else tensors, waits, first, last))


def _run(
    module: Module,
    tensors: Sequence[Registration],
    waits: Sequence[Fence],
    first: Sequence[SyncObject],
    last: Sequence[SyncObject],
) -> None:
    device = module.device
    try:
        for fence in waits:
            require(
                fence.source.reaches(fence.value, device.timeout_s), module.machine.settings.timeout_status
            )
        for source in first:
            source.signal()
        if buffers := [one.target.device for one in tensors if isinstance(one.target, BufferObject)]:
            module.run(buffers[: len(module.inputs)], buffers[len(module.inputs) :])
    except Status as fault:
        device.latch(fault.code)
    except BaseException:
        traceback.print_exc()
        device.latch(TASK_FAILED)
    device.ended += 1
    for source in last:  # a fence carries no error
        source.signal()
