"""Power, from the module's INA3221 monitors."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlarun.board.system import find, read, read_int

# No module has a rail for the DLA alone. These feed the DLA, the GPU and the CPU between them, so that every
# backend is charged for all that it keeps busy. The first set that can be read whole is used.
_RAILS = (
    ("VDD_CPU_CV", "VDD_GPU_SOC"),  # AGX Orin
    ("VDD_CPU_GPU_CV",),  # Orin NX, Orin Nano, Xavier NX
    ("CV", "CPU", "GPU"),  # AGX Xavier
    ("VDD_CPU_SOC_MSS", "VDD_GPU"),  # AGX Thor
    ("VDD_IN",),  # a small module as a whole
)
_PERIOD_S = 0.025  # each read is a transfer on a slow bus, and costs power itself

Channel = tuple[Path, Path]  # the files that hold millivolts and milliamperes


def _milliwatts(channel: Channel) -> float | None:
    millivolts, milliamperes = map(read_int, channel)
    return None if not millivolts or milliamperes is None else millivolts * milliamperes / 1000


def _readable_channels() -> dict[str, Channel]:
    channels = {}
    for label in find("sys/bus/i2c/devices/*/hwmon/hwmon*/in[123]_label"):
        folder, index = label.parent, label.name[2]
        channel = (folder / f"in{index}_input", folder / f"curr{index}_input")
        if "ina3221" in read(folder.parents[1] / "name") and _milliwatts(channel) is not None:
            channels[read(label)] = channel
    return channels


class Readings(list["float | None"]):
    """Milliwatts over a stretch of time; None for a read that failed."""

    @property
    def mean_mw(self) -> float | None:
        """None unless most reads succeeded."""
        good = [value for value in self if value is not None]
        return sum(good) / len(good) if 2 * len(good) > len(self) else None


class Rail:
    """One rail, or the sum of several."""

    def __init__(self, channels: dict[str, Channel]) -> None:
        self.name = "+".join(channels)
        self._channels = list(channels.values())

    @classmethod
    def find(cls) -> Rail | None:
        """The rails that feed this module's DLA, GPU and CPU, if they can be read."""
        channels = _readable_channels()
        for names in _RAILS:
            if all(name in channels for name in names):
                return cls({name: channels[name] for name in names})
        return None

    def read_mw(self) -> float | None:
        parts = [part for channel in self._channels if (part := _milliwatts(channel)) is not None]
        return sum(parts) if len(parts) == len(self._channels) else None

    @contextmanager
    def sampling(self) -> Iterator[Readings]:
        """Read the rail in a thread for as long as the block runs."""
        readings, done = Readings([self.read_mw()]), threading.Event()

        def sample() -> None:
            while not done.wait(_PERIOD_S):
                readings.append(self.read_mw())

        thread = threading.Thread(target=sample, name="dlarun-rail", daemon=True)
        thread.start()
        try:
            yield readings
        finally:
            done.set()
            thread.join()

    def measure(self, seconds: float) -> float | None:
        """Mean milliwatts over the next `seconds`."""
        with self.sampling() as readings:
            time.sleep(seconds)
        return readings.mean_mw
