"""Runs the doctor's work in workers, and turns whatever happens there into a finding."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeVar

from dlarun.board.libraries import Emulate
from dlarun.errors import DlarunError, Unavailable
from dlarun.measure.worker import call_in_worker

T = TypeVar("T")
Status = Literal["ok", "failed", "skipped"]

RUN_TIMEOUT_S = 120
BUILD_TIMEOUT_S = 900  # a first GPU build on a Jetson takes minutes
_SELF_REFERENCES = (
    " Run `dlarun doctor` to check this machine.",
    " Run `dlarun doctor`.",
    " If none is open, run `dlarun doctor`.",
)


class Finding(NamedTuple):
    status: Status
    detail: Any  # what the work returned, or else the cause and its fix


def attempt(work: Callable[[], object]) -> Finding:
    try:
        return Finding("ok", work())
    except DlarunError as error:
        message = str(error)
        for advice in _SELF_REFERENCES:
            message = message.replace(advice, "")
        return Finding("skipped" if isinstance(error, Unavailable) else "failed", message)


class Workshop(NamedTuple):
    emulate: Emulate
    cache: str

    def call(self, function: Callable[..., T], *args: Any, timeout_s: float = RUN_TIMEOUT_S) -> T:
        """`function(emulate, *args)`, in a process of its own."""
        environment = {"DLARUN_CACHE": self.cache}
        return call_in_worker(function, self.emulate, *args, timeout_s=timeout_s, environment=environment)


@contextmanager
def workshop(emulate: Emulate) -> Iterator[Workshop]:
    """It has an empty cache, so that an earlier build cannot hide a broken compiler."""
    with tempfile.TemporaryDirectory(prefix="dlarun-doctor-", ignore_cleanup_errors=True) as cache:
        yield Workshop(emulate, cache)
