"""Output arrays in pinned memory, which the device fills with no pass of the CPU over them."""

from collections.abc import Sequence

from dlarun.ports import Port
from dlarun.runners.backend import Backend
from dlarun.runners.cuda_backend import CudaBackend, CudaSlot
from dlarun.runners.runner import Outputs

# Below this a copy costs nothing; above it, and beyond a few results, pinning would starve a board.
_WORTHWHILE_BYTES = range(32 << 10, 64 << 20)
_MOST_RESULTS = 3


class DirectOutputs:
    """Lends each result's memory for as long as its arrays live. Later results are ordinary arrays."""

    def __init__(self, backend: CudaBackend, ports: Sequence[Port]) -> None:
        self._backend, self._ports = backend, ports
        self._slots: list[CudaSlot] = []

    @classmethod
    def offered_by(cls, backend: Backend, ports: Sequence[Port]) -> "DirectOutputs | None":
        """Only where every output already has the model's type and order."""
        layouts = [(backend.outputs[port.name], port.dtype) for port in ports]
        plain = all(layout.conversion(False, dtype).plain_copy for layout, dtype in layouts)
        worthwhile = sum(layout.nbytes for layout, _ in layouts) in _WORTHWHILE_BYTES
        if isinstance(backend, CudaBackend) and backend.memory == "pinned" and plain and worthwhile:
            return cls(backend, ports)
        return None

    def lend(self) -> Outputs | None:
        free = (one for one in self._slots if all(block.borrower() is None for block in one.outputs.values()))
        slot = next(free, None)
        if slot is None:
            if len(self._slots) == _MOST_RESULTS:
                return None
            backend = self._backend
            slot = CudaSlot(backend, backend.slot.inputs, backend.staging(backend.outputs), "pinned")
            self._slots.append(slot)
        return {port.name: slot.outputs[port.name].lend(port.shape, port.dtype) for port in self._ports}

    def slot_of(self, out: Outputs) -> CudaSlot | None:
        """The slot that writes straight into `out`, if `out` is exactly what `lend` gave."""
        if type(out) is dict and len(out) == len(self._ports):
            for slot in self._slots:
                for port in self._ports:
                    array = slot.outputs[port.name].borrower()
                    if array is None or array is not out.get(port.name):
                        break
                else:
                    return slot
        return None
