"""The results format: what a comparison returns, saves and loads again."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from dlarun.errors import FileError
from dlarun.storage import StrPath, write_atomically

FORMAT_VERSION = 1
STUDIES = ("latency", "memory", "cold-start", "concurrency", "paced", "power")
MAX_BYTES = 1 << 30  # over a hundred million samples


class Energy(TypedDict):
    rail: str
    mj_per_frame: float
    idle_mw: float
    busy_mw: float


class Row(TypedDict):
    model: str
    study: str
    backend: str
    variant: str
    emulated: bool
    status: Literal["ok", "failed", "skipped"]
    reason: str | None
    valid: bool | None
    accuracy: dict[str, Any] | None
    core: int | None
    batch: int | None
    memory: str | None
    wait: str | None
    p50_us: float | None
    p90_us: float | None
    p99_us: float | None
    throughput_fps: float | None
    cpu_us: float | None
    stages_us: dict[str, float]
    samples_ns: dict[str, list[list[int]]]  # "infer" and "execute": one list for each round
    energy: Energy | None
    metrics: dict[str, Any]


class Model(TypedDict):
    name: str
    precision: str | None
    dla_share: float | None
    split: bool
    rewrites: list[str]
    placement: list[dict[str, Any]]
    timing_only: bool
    digest: str | None


class BoardState(TypedDict):
    model: str
    study: str
    snapshots: list[dict[str, Any]]
    flags: list[str]


class Comparison(TypedDict):
    """The time of row `a` over that of row `b`, with its 95% interval."""

    a: str
    b: str
    series: str  # "infer" or "execute"
    ratio: float
    low: float | None
    high: float | None
    verdict: str


class Verdict(TypedDict):
    model: str
    study: str
    scope: str  # "end to end" or "dla part"
    text: str
    winner: str | None
    comparisons: list[Comparison]
    flags: list[str]


class Results(TypedDict):
    format_version: int
    created: str
    provenance: dict[str, Any]
    settings: dict[str, Any]
    interrupted: bool
    ok: bool
    models: list[Model]
    board_state: list[BoardState]
    rows: list[Row]
    verdicts: list[Verdict]


def new_row(model: str, study: str, backend: str, **fields: Any) -> Row:
    """A row with every key: real, "ok", unchecked and without figures, unless `fields` say otherwise."""
    row: dict[str, Any] = dict.fromkeys(Row.__annotations__)
    row.update(model=model, study=study, backend=backend, variant="", emulated=False, status="ok")
    row.update(stages_us={}, samples_ns={}, metrics={})
    return cast(Row, row | fields)


def new_results(provenance: dict[str, Any], settings: dict[str, Any], **fields: Any) -> Results:
    """Results made now, with no rows unless `fields` bring them."""
    results = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "provenance": provenance,
        "settings": settings,
        "interrupted": False,
        "ok": True,
        "models": [],
        "board_state": [],
        "rows": [],
        "verdicts": [],
    }
    return cast(Results, results | fields)


def save_results(results: Results, path: StrPath) -> None:
    write_atomically(path, json.dumps(results, allow_nan=False, separators=(",", ":")).encode() + b"\n")


def load_results(path: StrPath) -> Results:
    try:
        return cast(Results, json.loads(Path(path).read_bytes()))
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot read {path}: {error}") from error
