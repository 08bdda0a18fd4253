"""Where dlarun keeps things, and how it writes them without ever leaving half a file."""

import os
from pathlib import Path

from dlarun.errors import FileError

StrPath = str | os.PathLike[str]


def cache_dir(name: str) -> Path:
    """A folder of the user's cache. It may not exist yet."""
    if root := os.environ.get("DLARUN_CACHE"):
        return Path(root) / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlarun" / name


def write_atomically(path: StrPath, data: bytes | memoryview) -> None:
    """Readers see the old content or the new, even after a crash or on a full disk."""
    target = Path(path)
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            f"Cannot write {target}: {error.strerror}. Free space or choose another path."
        ) from error
