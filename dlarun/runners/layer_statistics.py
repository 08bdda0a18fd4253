"""cuDLA's time for each layer of a loadable."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dlarun.board.system import find, read_int
from dlarun.errors import DeviceError, Unavailable
from dlarun.native import cudla as abi
from dlarun.runners.blocks import Block
from dlarun.runners.loadables import LoadedModule

_TOP_CLOCK_MHZ = 1600
_UNITS_IN_MS = {"ms": 1.0, "us": 1e-3, "ns": 1e-6}


def statistics_sizes(module: LoadedModule) -> list[int]:
    found = []
    try:
        if module.cudla.has("cudlaGetExternalExportTable"):
            found = module.cudla.tensors(module.handle, abi.NUM_OUTPUT_TASK_STATISTICS)
    except DeviceError as error:
        raise Unavailable(f"This cuDLA offers no layer statistics: {error}") from error
    if not found:
        raise Unavailable("cuDLA offers no layer statistics for this loadable. They need Orin and JetPack 6.")
    return [tensor.size for tensor in found]


def _durations(text: str) -> Iterator[tuple[str, float]]:
    header, *rows = [row for row in csv.reader(text.splitlines()) if len(row) > 2] or [[]]
    titles = [title.strip().lower() for title in header]
    try:
        name, start, end = (
            next(index for index, title in enumerate(titles) if word in title)
            for word in ("name", "start", "end")
        )
        unit = _UNITS_IN_MS[titles[start].rstrip(")")[-2:]]
        yield from [(row[name].strip(), (float(row[end]) - float(row[start])) * unit) for row in rows]
    except (StopIteration, LookupError, ValueError) as error:
        raise Unavailable(f"cuDLA's statistics have columns that dlarun cannot read: {header}.") from error


def profile(
    module: LoadedModule, run: Callable[[], None], buffers: Sequence[Block], iterations: int, core: int
) -> list[dict[str, Any]]:
    """Mean times. cuDLA counts cycles, so each row says which clock rate turned them into time."""
    caps = [read_int(path) for path in find(f"sys/bus/platform/devices/*.nvdla{core}/clk_cap/dla{core}_core")]
    clock_mhz = next((hertz // 1_000_000 for hertz in caps if hertz), _TOP_CLOCK_MHZ)
    totals: dict[str, float] = defaultdict(float)
    for _ in range(iterations):
        run()
        for index, buffer in enumerate(buffers):
            for name, ms in _durations(
                module.cudla.statistics_csv(module.device, buffer.address, clock_mhz, index)
            ):
                totals[name] += ms
    return [{"name": name, "ms": ms / iterations, "clock_mhz": clock_mhz} for name, ms in totals.items()]
