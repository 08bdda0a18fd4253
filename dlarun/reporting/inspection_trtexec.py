"""Text for trtexec's logs and exports."""

from collections.abc import Iterator

from dlarun.reporting import inspection_parts as parts
from dlarun.reporting.inspection_parts import Block, Facts, count, facts, listing, rows

MAX_RUNS_IN_FULL = 20
_TIMINGS = {
    "latency_ms": "latency",
    "h2d_ms": "copy in",
    "compute_ms": "compute",
    "d2h_ms": "copy out",
    "enqueue_ms": "enqueue",
}
_STATISTICS = ("min", "median", "mean", "p99", "max")
_OUTCOMES = {"aborted": "aborted (no PASSED or FAILED line)", "unknown": "outcome unknown (an excerpt)"}


def _throughput(found: Facts) -> str | None:
    return f"{found['throughput_qps']:.2f} queries/s" if found["throughput_qps"] else None


def _timings(found: Facts) -> Block:
    cells = [
        (label, *(f"{found[key][name]:.4f}" if name in found[key] else None for name in _STATISTICS))
        for key, label in _TIMINGS.items()
        if found[key]
    ]
    return rows(cells, ("ms", *_STATISTICS), right=range(1, 6))


def log(found: Facts) -> Iterator[Block]:
    runs = found["runs"]
    if len(runs) > 1:
        cells = [
            (number, run["status"], _throughput(run), run["dla_subgraphs"], run["command"])
            for number, run in enumerate(runs, 1)
        ]
        yield rows(cells, ("run", "status", "throughput", "DLA subgraphs", "command"), right=(0, 2, 3))
    for number, run in enumerate(runs[:MAX_RUNS_IN_FULL], 1):
        yield from _run(number, run)
    if len(runs) > MAX_RUNS_IN_FULL:
        yield f"--json has the other {count(len(runs) - MAX_RUNS_IN_FULL, 'run')} in full."


def _run(number: int, run: Facts) -> Iterator[Block]:
    subgraphs = run["dla_subgraphs"]
    if subgraphs is None and run["dla_core"] is not None:
        subgraphs = "not in this log; build with --verbose to see the placement"
    yield facts(
        (f"Run {number}", _OUTCOMES.get(run["status"], run["status"])),
        ("Command", run["command"]),
        ("TensorRT", run["tensorrt_version"]),
        ("Device", run["device"]),
        ("Precision", run["precision"]),
        ("DLA core", run["dla_core"]),
        ("DLA subgraphs", subgraphs),
        ("Throughput", _throughput(run)),
        ("Copies", "not made, so not timed" if run["data_transfers"] is False else None),
        ("Last line", run["last_line"]),
    )
    yield _timings(run)
    if run["placement"]:
        yield parts.placement(run["placement"])
    else:
        yield listing("On the DLA", run["dla_layers"])
        yield listing("On the GPU", run["gpu_layers"])
    yield listing(
        "Refused by the DLA", [f"{entry['layer']}: {entry['reason']}" for entry in run["fallbacks"]]
    )
    yield listing("Warnings", run["warnings"])
    yield listing("Errors", run["errors"])
    if run["status"] == "failed" and not run["errors"]:
        yield "The log has no error lines. trtexec writes them to stderr: save it with `2>&1`."


def times(found: Facts) -> Iterator[Block]:
    copies, compute = found["copy_share"], found["compute_share"]
    split = None if None in (copies, compute) else f"{copies:.1%} copies, {compute:.1%} compute (GPU and DLA)"
    yield facts(("Queries", f"{found['queries']:,}"), ("Throughput", _throughput(found)), ("Latency", split))
    yield _timings(found)
    if copies == 0:
        yield "No copies were timed: the run had no data transfers, or used managed memory."


def profile(found: Facts) -> Iterator[Block]:
    yield facts(
        ("Iterations", found["iterations"]),
        ("Layers", len(found["layers"])),
        ("Total", f"{found['total_ms']:.4f} ms"),
        ("Reformats", f"{found['reformat_ms']:.4f} ms"),
    )
    yield parts.layer_times(found["layers"])
    yield (
        "A profile does not say which device ran a layer, and ForeignNode in a name is no proof of DLA.\n"
        "Inspect the engine, or the log of a --verbose build."
    )
