"""Huge files: `dlarun inspect` as a whole command, and the engine scan against its rivals and floor."""

import json
import mmap
import os
import statistics
import subprocess
import sys
from time import perf_counter

import numpy as np
import pytest

from bench.races.race import race
from dlarun.formats.engine import find_loadables
from dlarun.formats.files import map_file
from tests.formats import made

MB = 10**6
# The peak of a child that this large process forks would start at this process's own.
MEASURED = (
    "import sys; from dlarun.cli.main import main; status = main(sys.argv[1:]); "
    "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0], file=sys.stderr); "
    "sys.exit(status)"
)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "huge"
    os.unlink(tmp_path / "huge")


def inspect_command(path, repeats=5):
    """The result, and the figures of the whole process, with the interpreter's start."""
    walls, cpus = [], []
    for _ in range(repeats):
        start, before = perf_counter(), os.times()
        command = [sys.executable, "-c", MEASURED, "inspect", path, "--json"]
        done = subprocess.run(command, capture_output=True, check=True)
        walls.append(perf_counter() - start)
        cpus.append(sum(os.times()[2:4]) - sum(before[2:4]))
    peak_mb = int(done.stderr.split()[-1]) * 1024 / MB
    return json.loads(done.stdout), {"s": statistics.median(walls), "cpu_s": min(cpus), "peak_mb": peak_mb}


@pytest.mark.parametrize("blobs", [1, 2000])
def test_inspecting_a_500_mb_loadable(figures, path, blobs):
    weights = os.urandom(500 * MB // blobs)
    layers = [f"layer{index}" for index in range(blobs)]
    path.write_bytes(made.loadable(layers, {f"tb-{index}": weights for index in range(blobs)}))
    found, measured = inspect_command(path)
    assert (found["weight_bytes"], found["layers"]) == (500 * MB, layers)
    figures(f"{blobs} blobs", **measured)


@pytest.mark.parametrize("filling", ["random", "fp16 weights", "zeros"])
def test_scanning_a_1_gb_engine(figures, path, filling):
    rng = np.random.default_rng(0)
    block = {
        "random": lambda: rng.bytes(10 * MB),
        "fp16 weights": lambda: rng.normal(0, 0.05, 5 * MB).astype(np.float16).tobytes(),
        "zeros": lambda: bytes(10 * MB),
    }[filling]()
    path.write_bytes(made.plan(b"".join([*[block] * 100, b"x", made.loadable()])))

    def with_mmap_find():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            at = 0
            while at >= 0:
                at = data.find(b"NVDA", at + 1)

    rivals = {
        "dlarun": lambda: find_loadables(map_file(path)),
        "mmap.find": with_mmap_find,
        "floor (one pass)": lambda: np.frombuffer(map_file(path), np.uint8).max(),
    }
    gb_per_s = {name: 1 / seconds for name, seconds in race(rivals, seconds=0.1, rounds=3).items()}
    found, measured = inspect_command(path, repeats=3)
    assert [loadable["offset"] for loadable in found["loadables"]] == [56 + 1000 * MB + 1]
    figures(filling, **{f"{name} GB/s": rate for name, rate in gb_per_s.items()}, **measured)


TIMING = "[V] [TRT] Tactic: 0x5b8bf1b8028629d9 Time: 0.450862"
AVERAGE = "[I] Average on 10 runs - GPU latency: 23.1271 ms - Host latency: 23.3829 ms (enqueue 2.66291 ms)"
FALLBACK = (
    "[W] [TRT] Layer '/model/{}' (SHUFFLE): Unsupported on DLA. Switching this layer's device type to GPU."
)
LOGS = {
    "one verbose run": lambda: made.log(*[TIMING] * 1_360_000, "[I] Throughput: 5 qps"),
    "runs of 15 kB": lambda: (made.LOG.replace("[I] Thr", f"{AVERAGE}\n" * 145 + "[I] Thr")) * 6600,
    "coloured, CRLF": lambda: made.log(*[f"\x1b[2m{TIMING}\x1b[0m\r"] * 1_210_000, "[I] Throughput: 5 qps"),
    "nothing but fallbacks": lambda: made.log(
        *(FALLBACK.format(index % 5000) for index in range(765_000)), "[I] Throughput: 5 qps"
    ),
}


@pytest.mark.parametrize("case", LOGS)
def test_reading_a_100_mb_log(figures, path, case):
    path.write_bytes(LOGS[case]().encode())
    found, measured = inspect_command(path, repeats=3)
    assert all(run["throughput_qps"] for run in found["runs"])
    figures(case, mb=found["file_size"] / MB, runs=len(found["runs"]), **measured)
