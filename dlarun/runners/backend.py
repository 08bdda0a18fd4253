"""What a backend gives the pipeline: layouts, and slots of bound buffers that it can run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from dlarun.layout import Layout
from dlarun.runners.blocks import Block

POISON = 0x7F  # NaN in FP16, 3e38 in FP32, and the top of the INT8 range
Blocks = Mapping[str, Block]


class Slot(ABC):
    """One frame's buffers. The four stages are each complete when they return; the rest fuse them."""

    inputs: Blocks
    outputs: Blocks

    @abstractmethod
    def copy_in(self) -> None: ...

    @abstractmethod
    def submit(self) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def copy_out(self) -> None: ...

    @abstractmethod
    def start(self) -> None:
        """Queue a whole frame."""

    @abstractmethod
    def finish(self) -> None:
        """Wait until the CPU can read the outputs of `start`. Any thread may call this."""

    @abstractmethod
    def settle(self) -> bool:
        """Let whatever is in flight end, raising nothing. False if it is still running."""

    @abstractmethod
    def poison(self) -> None:
        """Overwrite the outputs, wherever a copy of them lives."""

    def run(self) -> None:
        self.start()
        self.finish()

    def execute(self) -> None:
        self.submit()
        self.wait()


class Backend(ABC):
    """Each resource is released by `stack`, so a failed open unwinds in reverse."""

    inputs: dict[str, Layout]
    outputs: dict[str, Layout]
    slot: Slot
    stack: ExitStack
    info: dict[str, Any]
    enter: Callable[[], object] = tuple  # readies the calling thread; by default, nothing

    @abstractmethod
    def extra_slot(self) -> Slot:
        """Buffers for one more frame in flight."""

    @abstractmethod
    def layer_times(self, iterations: int) -> list[dict[str, Any]]: ...
