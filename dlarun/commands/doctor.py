"""What this machine can run, and the fix for what it can't."""

import json
import os
from typing import Any

from tqdm import tqdm

from dlarun.board.libraries import Emulate
from dlarun.board.turns import board_turn
from dlarun.checkup.diagnosis import diagnose
from dlarun.checkup.privacy import impersonal
from dlarun.checkup.workshop import Workshop, workshop
from dlarun.reporting.progress import step
from dlarun.storage import StrPath, write_atomically

FORMAT_VERSION = 1
SELFTEST_FILE = "dlarun-selftest.json"


def _save(report: dict[str, Any], path: StrPath) -> None:
    write_atomically(path, json.dumps(impersonal(report), indent=1, allow_nan=False).encode() + b"\n")


def _selftest(shop: Workshop, report: dict[str, Any], path: StrPath) -> None:
    """Saves before every step, so that the file names the one that hung the board, if one does."""
    from dlarun.checkup.selftest import SelfTest

    test = SelfTest(shop, report)
    done: dict[str, Any] = {"runs": [], "questions": []}
    report["selftest"] = done
    try:
        with board_turn(), tqdm(test.steps(), desc="Self-test", leave=False, disable=None) as steps:
            for one in steps:
                done["stopped_at"] = one.labels
                _save(report, path)
                done[one.section].append(test.perform(one))
        done["stopped_at"] = None
    except KeyboardInterrupt:
        report["interrupted"] = True
    # A question may have any answer, but every run must be right.
    report["ok"] = report["ok"] and all(run["status"] != "failed" for run in done["runs"])
    _save(report, path)


def doctor(selftest: bool = False, save: StrPath | None = None, emulate: Emulate = None) -> dict[str, Any]:
    """Load each library in a worker, and say of each backend that it is ready, or why not and the fix.

    `selftest` also builds and runs tiny models, and saves its findings, by default in dlarun-selftest.json.
    A saved file holds no personal details.
    """
    path = save or (SELFTEST_FILE if selftest else None)
    with workshop(emulate) as shop:
        with step("Loading each library"):
            report = {"format_version": FORMAT_VERSION, **diagnose(shop), "interrupted": False}
        if path and selftest:
            _selftest(shop, report, path)
        elif path:
            _save(report, path)
    return {**report, "saved": path and os.fspath(path)}
