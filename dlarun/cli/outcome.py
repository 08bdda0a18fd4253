"""What a subcommand hands back to be printed."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    data: Mapping[str, Any]  # printed with --json
    text: str  # printed otherwise
    ok: bool = True  # False exits with 1
