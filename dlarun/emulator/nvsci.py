"""What NvSciBuf and NvSciSync share: modules, attribute lists, and a panic for any stale handle."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

from dlarun.emulator.abi import CLibrary, export, read, require, write
from dlarun.emulator.machine import Status, panic

T = TypeVar("T")
BAD_PARAMETER = 0x100
RECONCILIATION_FAILED = 0x10100


class Module:
    def __init__(self, family: str) -> None:
        self.family = family


class AttributeList:
    def __init__(self, module: Module, reconciled: bool = False) -> None:
        self.module = module
        self.reconciled = reconciled
        self.values: dict[int, ctypes.Array[ctypes.c_char]] = {}

    def put(self, key: int, data: bytes) -> None:
        self.values[key] = ctypes.create_string_buffer(data, len(data))

    def number(self, key: int) -> int:
        return int.from_bytes(self.values[key].raw, "little") if key in self.values else 0


class NvSciLibrary(CLibrary):
    UNKNOWN_ERROR = 1
    INJECTED_ERROR = 0x30
    KEYS: ClassVar[Mapping[int, Sequence[int]]]  # the lengths that each writable key may have

    def get(self, handle: int, kind: type[T]) -> T:
        require(handle, BAD_PARAMETER)
        thing = self.machine.find(handle, kind)
        module = getattr(thing, "module", thing)
        if thing is None or getattr(module, "family", self.PREFIX) != self.PREFIX:
            panic(f"{self.PREFIX} was given a stale or invalid {kind.__name__} handle")
        return thing

    def give(self, out: int, thing: object) -> None:
        require(out, BAD_PARAMETER)
        write(out, "Q", self.machine.register(thing))

    def release(self, handle: int, kind: type) -> None:
        if handle:
            self.get(handle, kind)
            self.machine.forget(handle)

    def reconciled(self, handle: int) -> AttributeList:
        attributes = self.get(handle, AttributeList)
        require(attributes.reconciled, BAD_PARAMETER)
        return attributes

    def allows(self, attributes: AttributeList, pairs: Mapping[int, bytes]) -> bool:
        """Whether these values may join the list."""
        raise NotImplementedError

    def merge(self, lists: Sequence[AttributeList], merged: AttributeList) -> bool:
        """Fill `merged`, or say that the lists conflict."""
        raise NotImplementedError

    @export("P")
    def module_open(self, out: int) -> None:
        self.give(out, Module(self.PREFIX))

    @export("P", void=True)
    def module_close(self, module: int) -> None:
        self.release(module, Module)

    @export("IIP")
    def check_version_compatibility(self, major: int, minor: int, out: int) -> None:
        require(out, BAD_PARAMETER)
        write(out, "?", major == 2)

    @export("PP")
    def attr_list_create(self, module: int, out: int) -> None:
        self.give(out, AttributeList(self.get(module, Module)))

    @export("P", void=True)
    def attr_list_free(self, handle: int) -> None:
        self.release(handle, AttributeList)

    @export("PPQ")
    def attr_list_set_attrs(self, handle: int, pairs: int, count: int) -> None:
        attributes = self.get(handle, AttributeList)
        require(pairs and count and not attributes.reconciled, BAD_PARAMETER)
        given: dict[int, bytes] = {}
        for index in range(count):
            key, value, length = read(pairs + 24 * index, "I4xQQ")
            fresh = key not in given and key not in attributes.values
            require(value and fresh and length in self.KEYS.get(key, ()), BAD_PARAMETER)
            given[key] = ctypes.string_at(value, length)
        require(self.allows(attributes, given), BAD_PARAMETER)
        for key, data in given.items():
            attributes.put(key, data)

    @export("PPQ")
    def attr_list_get_attrs(self, handle: int, pairs: int, count: int) -> None:
        attributes = self.get(handle, AttributeList)
        require(pairs and count, BAD_PARAMETER)
        for pair in range(pairs, pairs + 24 * count, 24):
            value = attributes.values.get(read(pair, "I")[0])
            write(pair + 8, "QQ", *((0, 0) if value is None else (ctypes.addressof(value), len(value))))

    @export("PQPP")
    def attr_list_reconcile(self, array: int, count: int, out: int, conflicts: int) -> None:
        require(array and count and out and conflicts, BAD_PARAMETER)
        lists = [self.get(handle, AttributeList) for handle in read(array, f"{count}Q")]
        module = lists[0].module
        require(all(one.module is module and not one.reconciled for one in lists), BAD_PARAMETER)
        merged = AttributeList(module, reconciled=True)
        if not self.merge(lists, merged):
            self.give(conflicts, AttributeList(module))
            raise Status(RECONCILIATION_FAILED)
        write(conflicts, "Q", 0)
        self.give(out, merged)
