"""What stands behind cuDLA's handles."""

import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from dlarun.emulator.bridge import Bridge
from dlarun.emulator.machine import Machine
from dlarun.emulator.nvscisync import Fence, SyncObject
from dlarun.emulator.program import Program
from dlarun.emulator.timeline import Timeline
from dlarun.formats.tensor import Tensor
from dlarun.ports import Array

INVALID_PARAM, INVALID_ADDRESS, CUDA, UMD, INVALID_DEVICE, INVALID_ATTRIBUTE = 1, 4, 6, 7, 8, 9
MEMORY_REGISTERED, INVALID_MODULE, UNSUPPORTED, NVSCI = 11, 12, 13, 14
STATISTICS_BYTES = 64


class Device:
    def __init__(self, core: int, standalone: bool) -> None:
        self.core = core
        self.timeline = Timeline() if standalone else None
        self.module: Module | None = None
        self.used = False  # a handle takes one loadable in its life
        self.error = 0
        self.ended = 0  # standalone tasks, counted before their fences are signalled
        self.timeout_s = 30.0
        self.held_waits: list[Fence] = []  # from an events-only submit
        self.held_signals: list[SyncObject] = []

    def latch(self, status: int) -> None:
        self.error = status

    def in_flight(self) -> int:
        if self.timeline:
            return self.timeline.queued - self.ended
        bridge = self.module.bridge if self.module else None
        return bridge.queued - bridge.finished if bridge else 0


class Module:
    def __init__(
        self,
        machine: Machine,
        device: Device,
        program: Program,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        self.machine, self.device, self.program = machine, device, program
        self.inputs, self.outputs = inputs, outputs
        block = Tensor("statistics", (1, 1, 1, STATISTICS_BYTES), STATISTICS_BYTES, (0,) * 8, 0, 0, 0, 0, 0)
        self.statistics = [block] if machine.settings.statistics else []
        self.source = (0, b"")  # where the caller's bytes were, and how they began
        self.bridge: Bridge | None = None
        if device.timeline is None:
            self.bridge = Bridge(machine, program, self.run, device.latch, [t.size for t in self.statistics])

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        backend, count = "hybrid" if self.bridge else "standalone", len(self.outputs)
        start = time.perf_counter()
        self.machine.execute(backend, self.device.core, self.program, inputs, outputs[:count])
        for statistics in outputs[count:]:  # the one time that the emulator really has
            struct.pack_into("<d", statistics.data, 0, (time.perf_counter() - start) * 1e3)


class Registration(NamedTuple):
    device: Device
    target: object  # a CUDA pointer, an NvSciBuf object or an NvSciSync object
    nbytes: int = 0
    flags: int = 0
