"""The tables of a loadable. A record's fields are its FlatBuffers slots, in order."""

from typing import Any, NamedTuple

from flatbuffers.number_types import Int16Flags as I16
from flatbuffers.number_types import Int32Flags as I32
from flatbuffers.number_types import Uint8Flags as U8
from flatbuffers.number_types import Uint16Flags as U16
from flatbuffers.number_types import Uint32Flags as U32
from flatbuffers.number_types import Uint64Flags as U64

IDENTIFIER = b"NVDA"
OPEN_VERSION, TENSORRT_VERSION = (0, 7, 0), (0, 9, 0)

# Who consumes a task or blob.
DATA, DLA, CPU = 0, 1, 2
# Where a region lies, and its flag bits.
DRAM, SRAM = 0, 1
ALLOCATE, FILL, INPUT, OUTPUT = 1, 2, 4, 8

POOL_BLOBS = {
    "sram": "property_local_cvsram_pool_size",
    "local_dram": "property_local_dram_pool_size",
    "global_dram": "property_global_dram_pool_size",
}

# The statistics blob: a count and two constants, then records that each start with a layer's name.
STATISTICS_ROLE = 8
NAMES_START, NAME_PITCH, NAME_BYTES = 12, 1088, 256


def statistics_size(records: int) -> int:
    return 64 + 1472 * records


Version = tuple[int, ...]


class Task(NamedTuple):
    id: int
    consumer: int
    core: int  # -1 is any
    addresses: tuple[int, ...]
    awaits: tuple[int, ...]
    raises: tuple[int, ...]


class Region(NamedTuple):
    id: int
    location: int
    flags: int
    size: int
    alignment: int
    contents: tuple[str, ...] = ()
    offsets: tuple[int, ...] = ()
    binding: int = 0
    tensor: int = 0


class Address(NamedTuple):
    id: int
    region: int
    offset: int
    size: int


class Event(NamedTuple):
    id: int
    kind: int
    target: int
    value: int
    action: int


class Blob(NamedTuple):
    name: str
    size: int
    consumer: int
    role: int
    version: Version | None
    content: memoryview
    second_version: Version | None


class TensorEntry(NamedTuple):
    name: str
    id: int
    region: int
    size: int
    offset: int
    data_format: int
    data_type: int
    data_category: int
    pixel_format: int
    pixel_mapping: int
    n: int
    c: int
    h: int
    w: int
    stride_0: int
    stride_1: int
    stride_2: int
    stride_3: int
    stride_4: int
    stride_5: int
    stride_6: int
    stride_7: int


class Relocation(NamedTuple):
    address: int
    region: int
    offset: int
    consumer: int
    role: int
    kind: int


class Submission(NamedTuple):
    id: int
    tasks: tuple[int, ...]


class Root(NamedTuple):
    version: Version | None
    tasks: tuple[Task, ...]
    regions: tuple[Region, ...]
    addresses: tuple[Address, ...]
    events: tuple[Event, ...]
    blobs: tuple[Blob, ...]
    tensors: tuple[TensorEntry, ...]
    relocations: tuple[Relocation, ...]
    submissions: tuple[Submission, ...]
    second_version: Version | None


# A slot holds a number, three inline bytes (VERSION), a str, bytes, or a list of numbers, strs or records.
VERSION = object()
SLOTS: dict[type, tuple[Any, ...]] = {
    Task: (U16, U32, I16, [U16], [U16], [U16]),
    Region: (U16, U8, U16, U64, U32, [str], [U64], U16, U16),
    Address: (U16, U16, U64, U64),
    Event: (U16, U8, U16, U32, U8),
    Blob: (str, U64, U32, U32, VERSION, bytes, VERSION),
    TensorEntry: (str, U16, U16, U64, U64, *[U8] * 5, *[I32] * 4, *[U32] * 8),
    Relocation: (U16, U16, U64, U32, U32, U8),
    Submission: (U16, [U16]),
    Root: (
        VERSION,
        [Task],
        [Region],
        [Address],
        [Event],
        [Blob],
        [TensorEntry],
        [Relocation],
        [Submission],
        VERSION,
    ),
}
