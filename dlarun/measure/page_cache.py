"""Moves a file into and out of the page cache, without root."""

import ctypes
import mmap
import os
from pathlib import Path

from dlarun.errors import Unavailable


def cached_share(path: Path) -> float:
    """The share of a file's pages that are in memory."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        pages = ctypes.create_string_buffer(-(-len(mapping) // mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        if ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapping)), pages):
            return 1.0
    return sum(page & 1 for page in pages.raw) / len(pages)


def load(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fdatasync(file.fileno())  # a dirty page would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(path) > 0.5:
        raise Unavailable(
            f"{path.name} cannot be shown to leave the page cache: it is in a memory file system, mapped "
            "by another process, or not yours to write. Copy it to a disk."
        )
