"""`dlarun validate`: structure, interface and numbers. A level that could not run never reads as passed."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlarun.commands.validate_files import Findings, Job, check_files, check_interface
from dlarun.commands.validate_numbers import check_numbers
from dlarun.errors import FileError, Unavailable
from dlarun.formats.sniff import KINDS, sniff
from dlarun.measure.checking import Inputs
from dlarun.measure.settings import Settings, choose
from dlarun.ports import BACKENDS, FALLBACK
from dlarun.storage import StrPath

_LEVELS = {"structure": check_files, "interface": check_interface, "numbers": check_numbers}


def validate(
    path: StrPath,
    onnx: StrPath | None = None,
    *,
    inputs: Inputs | None = None,
    backends: str | Iterable[str] | None = None,
    core: int = 0,
    shapes: Mapping[str, Sequence[int]] | None = None,
    scales: Mapping[str, float] | None = None,
    precision: str | None = None,
    emulate: bool | str | None = None,
) -> dict[str, Any]:
    """Check a bundle, or a bare loadable or engine against the model `onnx` that it was built from.

    Each level has a `status`: "passed", "failed" or "not run", with a `reason`. `ok` says that none failed,
    and `complete` that all three passed, on every backend.
    """
    path = os.fspath(path)
    kind = _require_kinds(path, onnx)
    named = choose("backend", backends or (), (*BACKENDS, FALLBACK))
    settings = Settings(backends=named, core=core, emulate=emulate)
    job = Job(path, kind, onnx, shapes or {}, scales, precision, inputs, settings)
    levels: dict[str, dict[str, Any]] = {}
    blocked = None
    for name, check in _LEVELS.items():
        try:
            findings = Findings(unchecked=blocked) if blocked else check(job)
        except Unavailable as error:
            findings = Findings(unchecked=str(error))
        levels[name] = _level(findings)
        if findings.problems:
            blocked = f"The {name} check failed."
    complete = all(
        level["status"] == "passed" for level in (*levels.values(), *levels["numbers"]["backends"])
    )
    return {"kind": kind, "path": path, "ok": blocked is None, "complete": complete, **levels}


def _require_kinds(path: str, onnx: StrPath | None) -> str:
    kind = sniff(path)
    if kind not in ("bundle", "loadable", "engine"):
        fix = (
            "Build it with `dlarun build`, or give it as --onnx" if kind == "onnx" else "Try `dlarun inspect`"
        )
        raise FileError(f"{path} is {KINDS[kind]}, but validate takes a bundle, loadable or engine. {fix}.")
    if onnx is not None and (other := sniff(onnx)) != "onnx":
        raise FileError(
            f"{onnx} is {KINDS[other]}, but --onnx takes the ONNX model that {path} was built from."
        )
    return kind


def _level(findings: Findings) -> dict[str, Any]:
    status = "failed" if findings.problems else "not run" if findings.unchecked else "passed"
    return {
        "status": status,
        "ran": status != "not run",
        "reason": findings.unchecked if status == "not run" else None,
        "problems": list(findings.problems),
        "notes": list(findings.notes),
        "backends": list(findings.backends),
    }
