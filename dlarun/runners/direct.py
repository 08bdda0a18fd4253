"""Spares `infer` the CPU's pass over arrays that already have the device's type and order."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlarun.ports import Array, Port
from dlarun.runners.cuda_backend import CudaBackend, CudaSlot
from dlarun.runners.lane import Converter, Lane
from dlarun.runners.runner import Outputs

# Below this a copy costs nothing; above it, and beyond a few results, pinning would starve a board.
_PINNED_RESULT_BYTES = range(32 << 10, 64 << 20)
_MOST_PINNED_RESULTS = 3
# From this size, a discrete GPU's driver stages an array faster than we do: it copies while it sends.
_DRIVER_STAGED_BYTES = 512 << 10


def _plain(backend: CudaBackend, port: Port) -> bool:
    layout = (backend.inputs | backend.outputs).get(port.name)
    return layout is not None and layout.conversion(False, port.dtype).plain_copy


class _Uploader(Converter):
    """Sends an input as soon as it is given: from the caller's own array, if that needs no packing."""

    def __init__(self, backend: CudaBackend, port: Port) -> None:
        self._layout, self._upload = backend.inputs[port.name], backend.slot.uploads[port.name]
        self._cuda, self._address, self._stream = backend.cuda, backend.addresses[port.name], backend.stream
        super().__init__(port, self._layout, backend.slot.inputs[port.name].array, packs=True)

    def bind(self, dtype: np.dtype[Any]) -> Callable[[Array], None]:
        pack, upload = super().bind(dtype), self._upload
        call, address, stream = self._cuda.call, self._address, self._stream

        def send(array: Array) -> None:
            call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)

        def pack_and_send(array: Array) -> None:
            pack(array)
            upload()

        return send if self._layout.conversion(True, dtype).plain_copy else pack_and_send


def direct_lane(backend: CudaBackend, inputs: Sequence[Port], outputs: Sequence[Port]) -> Lane | None:
    """A lane over the bound buffers whose large inputs skip our staging. None if it would gain nothing."""
    large = [
        p for p in inputs if _plain(backend, p) and backend.inputs[p.name].nbytes >= _DRIVER_STAGED_BYTES
    ]
    if not large or backend.cuda.attribute("INTEGRATED"):
        return None
    staged = {
        name: block for name, block in backend.slot.inputs.items() if name not in [p.name for p in large]
    }
    slot = CudaSlot(backend, staged, backend.slot.outputs, "pinned")
    lane = Lane(slot, inputs, outputs, backend.inputs | backend.outputs)
    lane.packers += [_Uploader(backend, port) for port in large]
    return lane


class PinnedResults:
    """Output arrays that the device fills itself. Each result's memory is lent for as long as it lives."""

    def __init__(self, backend: CudaBackend, lane: Lane, ports: Sequence[Port]) -> None:
        self._backend, self._inputs, self._ports = backend, lane.slot.inputs, ports
        self._slots: list[CudaSlot] = []

    @classmethod
    def offered_by(cls, backend: CudaBackend, lane: Lane, ports: Sequence[Port]) -> "PinnedResults | None":
        worthwhile = sum(layout.nbytes for layout in backend.outputs.values()) in _PINNED_RESULT_BYTES
        return cls(backend, lane, ports) if worthwhile and all(_plain(backend, p) for p in ports) else None

    def lend(self) -> Outputs | None:
        """None once a few results are out, so that a list of them does not pin memory without end."""
        free = (one for one in self._slots if all(block.borrower() is None for block in one.outputs.values()))
        slot = next(free, None)
        if slot is None:
            if len(self._slots) == _MOST_PINNED_RESULTS:
                return None
            slot = CudaSlot(
                self._backend, self._inputs, self._backend.staging(self._backend.outputs), "pinned"
            )
            self._slots.append(slot)
        return {port.name: slot.outputs[port.name].lend(port.shape, port.dtype) for port in self._ports}

    def slot_of(self, out: Outputs) -> CudaSlot | None:
        """The slot that writes straight into `out`, if `out` is exactly what `lend` gave."""
        if type(out) is dict and len(out) == len(self._ports):
            for slot in self._slots:
                for name, block in slot.outputs.items():
                    array = block.borrower()
                    if array is None or not array.flags.writeable or out.get(name) is not array:
                        break
                else:
                    return slot
        return None
