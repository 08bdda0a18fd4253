"""Terminal text in which users' names stay text."""

import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object, lines: bool = False) -> str:
    """Spell out control characters, which a terminal would obey. `lines` keeps line breaks."""
    parts = str(value).split("\n") if lines else [str(value)]
    return "\n".join(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], part) for part in parts)


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), right: Iterable[int] = ()) -> str:
    """A plain table of ready-formatted cells. `right` lists the columns to align right."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    numeric = set(right)
    aligns = ["right" if i in numeric else "left" for i in range(len(cells[0]))] if cells else None
    style = "simple" if headers else "plain"
    names = [printable(header) for header in headers]
    return tabulate(cells, names, tablefmt=style, disable_numparse=True, colalign=aligns)
