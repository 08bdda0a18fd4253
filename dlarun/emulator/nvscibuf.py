"""NvSciBuf. A cached buffer really has two copies, so a missing flush gives wrong numbers."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from dlarun.emulator.abi import export, fresh_memory, require, write
from dlarun.emulator.nvsci import BAD_PARAMETER, AttributeList, NvSciLibrary

_TYPES, _CPU_ACCESS, _PERMISSION, _CPU_CACHE, _GPU_ID, _NEEDS_FLUSH, _ACTUAL_PERMISSION = range(1, 8)
_RAW_SIZE, _RAW_ALIGNMENT = 0x10000, 0x10001
_DATA_TYPE, _RANK, _SIZES, _ALIGNMENTS, _BASE_ALIGNMENT = 0x30000, 0x30001, 0x30002, 0x30003, 0x30006
_RAW, _TENSOR = 1, 3
_READ_ONLY, _READ_WRITE = 1, 3
_ITEM_BYTES = {2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 4, 8: 2, 9: 4, 11: 1}
_NOT_PERMITTED = 0x21


def _extent(attributes: AttributeList) -> tuple[int, int]:
    """Size and alignment in bytes. The size is 0 if the list does not define a buffer."""
    number = attributes.number
    if number(_TYPES) == _RAW:
        return number(_RAW_SIZE), number(_RAW_ALIGNMENT) or 1
    rank = number(_RANK)
    lengths = [len(attributes.values.get(key, b"")) for key in (_DATA_TYPE, _SIZES, _ALIGNMENTS)]
    if number(_TYPES) != _TENSOR or not rank or lengths != [4, 8 * rank, 4 * rank]:
        return 0, 1
    sizes = struct.unpack(f"<{rank}Q", attributes.values[_SIZES].raw)
    return math.prod(sizes) * _ITEM_BYTES.get(number(_DATA_TYPE), 0), number(_BASE_ALIGNMENT) or 1


class BufferObject:
    def __init__(self, attributes: AttributeList, handle: int) -> None:
        self.attributes = attributes
        self.list_handle = handle
        size, alignment = _extent(attributes)
        self.device = self.cpu = fresh_memory(size, max(alignment, 8))
        if attributes.number(_NEEDS_FLUSH):
            self.cpu = fresh_memory(size, max(alignment, 8))
            self._clean = self.cpu.copy()

    def flush(self, span: slice) -> None:
        """Write back what the CPU changed, then drop the cached copy."""
        if self.cpu is not self.device:
            cpu, clean, device = self.cpu[span], self._clean[span], self.device[span]
            changed = cpu != clean
            if changed.any():
                np.copyto(device, cpu, where=changed)
            cpu[:] = clean[:] = device


class NvSciBuf(NvSciLibrary):
    PREFIX = "NvSciBuf"
    KEYS: ClassVar[Mapping[int, Sequence[int]]] = {
        _TYPES: (4,),
        _CPU_ACCESS: (1,),
        _PERMISSION: (4,),
        _CPU_CACHE: (1,),
        _GPU_ID: range(16, 129, 16),
        _RAW_SIZE: (8,),
        _RAW_ALIGNMENT: (8,),
        _DATA_TYPE: (4,),
        _RANK: (4,),
        _SIZES: range(8, 65, 8),
        _ALIGNMENTS: range(4, 33, 4),
        _BASE_ALIGNMENT: (8,),
    }

    def allows(self, attributes: AttributeList, pairs: Mapping[int, bytes]) -> bool:
        numbers = {key: int.from_bytes(data, "little") for key, data in pairs.items()}
        kind = numbers.get(_TYPES, attributes.number(_TYPES))
        return (
            all(key >> 16 in (0, kind) for key in pairs)
            and numbers.get(_PERMISSION, _READ_ONLY) in (_READ_ONLY, _READ_WRITE)
            and all(numbers.get(key, 1).bit_count() == 1 for key in (_RAW_ALIGNMENT, _BASE_ALIGNMENT))
        )

    def merge(self, lists: Sequence[AttributeList], merged: AttributeList) -> bool:
        largest_wins = (_CPU_ACCESS, _PERMISSION, _CPU_CACHE, _RAW_ALIGNMENT, _BASE_ALIGNMENT)
        for one in lists:
            for key, value in one.values.items():
                if key not in merged.values or (key in largest_wins and one.number(key) > merged.number(key)):
                    merged.put(key, value.raw)
                elif key not in largest_wins and value.raw != merged.values[key].raw:
                    return False
        needs_flush = merged.number(_CPU_CACHE) and self.settings.cpu_cache != "coherent"
        merged.put(_NEEDS_FLUSH, bytes([needs_flush]))
        merged.put(_ACTUAL_PERMISSION, struct.pack("<I", merged.number(_PERMISSION) or _READ_ONLY))
        return _extent(merged)[0] > 0

    @export("PP")
    def obj_alloc(self, reconciled: int, out: int) -> None:
        attributes = self.reconciled(reconciled)
        require(out, BAD_PARAMETER)
        self.give(out, BufferObject(attributes, self.machine.register(attributes)))

    @export("P", void=True)
    def obj_free(self, handle: int) -> None:
        if handle:
            self.machine.forget(self.get(handle, BufferObject).list_handle)
            self.machine.forget(handle)

    @export("PP")
    def obj_get_attr_list(self, handle: int, out: int) -> None:
        require(out, BAD_PARAMETER)
        write(out, "Q", self.get(handle, BufferObject).list_handle)

    @export("PP")
    def obj_get_const_cpu_ptr(self, handle: int, out: int) -> None:
        buffer = self.get(handle, BufferObject)
        require(out and buffer.attributes.number(_CPU_ACCESS), BAD_PARAMETER)
        write(out, "Q", buffer.cpu.ctypes.data)

    @export("PP")
    def obj_get_cpu_ptr(self, handle: int, out: int) -> None:
        permission = self.get(handle, BufferObject).attributes.number(_ACTUAL_PERMISSION)
        require(permission == _READ_WRITE, BAD_PARAMETER)
        self.obj_get_const_cpu_ptr(handle, out)

    @export("PQQ")
    def obj_flush_cpu_cache_range(self, handle: int, offset: int, length: int) -> None:
        buffer = self.get(handle, BufferObject)
        require(length and offset + length <= buffer.cpu.size, BAD_PARAMETER)
        require(buffer.attributes.number(_CPU_ACCESS), _NOT_PERMITTED)
        if self.settings.cpu_cache != "broken":
            buffer.flush(slice(offset, offset + length))
