"""Keeps compiled kernels on disk. A damaged, missing or unwritable cache only costs a compilation."""

import zlib
from contextlib import suppress
from pathlib import Path

from dlarun.errors import FileError
from dlarun.storage import cache_dir, write_atomically


def load(key: str) -> bytes | None:
    """The code that was stored for `key`, which must spell out all that the code depends on."""
    try:
        entry = _path(key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: this user has no home folder
        return None
    code = entry[len(_entry(key, b"")) :]
    return code if entry == _entry(key, code) else None


def store(key: str, code: bytes) -> None:
    with suppress(FileError, RuntimeError):
        write_atomically(_path(key), _entry(key, code))


def _entry(key: str, code: bytes) -> bytes:
    return f"{key}\n{zlib.crc32(code):08x}\n".encode() + code


def _path(key: str) -> Path:
    return cache_dir("kernels") / f"{zlib.crc32(key.encode()):08x}{zlib.adler32(key.encode()):08x}"
