"""Takes personal details out of messages that libraries wrote."""

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from typing import Any

# Keys under which free text is kept. The rest of a report holds our own words, versions and numbers.
_MESSAGES = ("detail", "reason")
_PATH = re.compile(r"(?<![\w/.>~-])/(?!(?:usr|lib|dev|sys|proc|etc)/)[^\s'\"`(),:;]+/[^\s'\"`(),:;]+")
_IDENTIFIERS = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"  # UUID
    r"|\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b"  # MAC address
    r"|\b\d{13,}\b"  # serial number
    r"|[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    re.I,
)


def _names() -> list[str]:
    names = [socket.gethostname(), socket.gethostname().partition(".")[0], os.environ.get("SUDO_USER", "")]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return [name for name in names if name]


def _scrubbed(text: str) -> str:
    # These may hold spaces, which would end a path early.
    for folder in sorted({sys.prefix, os.getcwd(), tempfile.gettempdir(), os.path.expanduser("~")}, key=len)[
        ::-1
    ]:
        if folder not in ("/", "/usr", "/usr/local"):
            text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?![\w-])", "/private/folder", text)
    text = _IDENTIFIERS.sub("<id>", _PATH.sub("<path>", text))
    # Whole words only: Jetson users are often called nvidia, and so are its packages and folders.
    for name in _names():
        text = re.sub(rf"(?<![\w/-])(?<!runtime ){re.escape(name)}(?![\w/-])", "<name>", text)
    return text


def impersonal(data: Any, is_message: bool = False) -> Any:
    """A copy of a report without user or host names, private paths, serial numbers or UUIDs."""
    if isinstance(data, dict):
        return {key: impersonal(value, is_message or key in _MESSAGES) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [impersonal(item, is_message) for item in data]
    return _scrubbed(data) if is_message and isinstance(data, str) else data
