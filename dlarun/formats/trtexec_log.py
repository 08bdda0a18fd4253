"""Splits a trtexec log into runs. Memory follows what the runs say, not the size of the file."""

import re
from collections.abc import Iterator
from typing import Any

from dlarun.errors import FileError
from dlarun.formats.builder_log import MAX_LINE, split_prefix
from dlarun.formats.files import as_text, drop_pages, without_colour
from dlarun.formats.trtexec_run import CLUES, Run

MAX_RUNS = 100_000
_CHUNK_BYTES = 1 << 20
_BANNER = re.compile(r"&&&& (RUNNING|PASSED|FAILED) \S+(?: \[TensorRT\S* v([\d.]+)\])?[^#]*(?:# (.*))?")
_OPTIONS_HEADING = "=== Model Options ==="
_CLUES = ("&&&& ", _OPTIONS_HEADING, *CLUES)


def read_log(view: memoryview) -> list[dict[str, Any]]:
    """One summary for each run in the file, finished or not."""
    runs = [Run()]
    last_line = ""
    for text in _chunks(view):
        for start, end in _lines_with_clues(text):
            line, run = text[start:end], runs[-1]
            banner = _BANNER.search(line) if "&&&& " in line else None
            severity, message = split_prefix(line)
            if _starts_another(run, banner[1] if banner else message):
                run.last_line = _last_line(text, start + (banner.start() if banner else 0)) or last_line
                runs.append(run := Run())
                if len(runs) > MAX_RUNS:
                    raise FileError(f"The log holds over {MAX_RUNS:,} runs. Split the file.")
            if banner:
                run.read_banner(*banner.groups())
            elif message == _OPTIONS_HEADING:
                run.has_options = True
            else:
                run.read(severity, message)
        last_line = _last_line(text, len(text)) or last_line
    runs[-1].last_line = last_line
    return [run.summary() for run in runs]


def _starts_another(run: Run, message: str) -> bool:
    """Excerpts have no banners, so a run also ends where one of its unique lines comes again."""
    over = run.status in ("passed", "failed")
    if message == "RUNNING":
        return bool(run.status or run.has_options or run.throughput)
    if message == _OPTIONS_HEADING:
        return bool(over or run.has_options or run.throughput)
    if message.startswith("Throughput: "):
        return bool(over or run.throughput)
    return over and message in ("PASSED", "FAILED")


def _chunks(view: memoryview) -> Iterator[str]:
    """Whole lines, without colour codes. A line longer than a chunk is cut."""
    start = 0
    while start < len(view):
        data = bytes(view[start : start + _CHUNK_BYTES])
        size = (data.rfind(b"\n") + 1 if start + len(data) < len(view) else 0) or len(data)
        start += size
        drop_pages(view)
        text = without_colour(as_text(data[:size]))
        yield text.replace("\r", "\n") if "\r" in text else text


def _lines_with_clues(text: str) -> list[tuple[int, int]]:
    """A search for each clue is far quicker than a look at each line, since most lines say nothing."""
    ends = set()
    for clue in _CLUES:
        at = text.find(clue)
        while at >= 0:
            if (end := text.find("\n", at)) < 0:
                end = len(text)
            ends.add(end)
            at = text.find(clue, end)
    return [(text.rfind("\n", 0, end) + 1, end) for end in sorted(ends)]


def _last_line(text: str, end: int) -> str:
    return text[max(end - MAX_LINE, 0) : end].rstrip().rpartition("\n")[2]
