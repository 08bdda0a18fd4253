"""The pieces that descriptions of files are made of. A block is text, or None to leave it out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dlarun.reporting.text import printable, table

Facts = Mapping[str, Any]
Block = str | None

MAX_ROWS = 500  # --json has them all
_MAX_CELL = 110


def joined(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, blocks))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return count(nbytes, "byte")


def dims(shape: Sequence[object] | None) -> str:
    return "unknown" if shape is None else "x".join(map(str, shape)) or "scalar"


def facts(*pairs: tuple[str, object]) -> str:
    """Labelled lines. Those without a value are left out."""
    shown = [(label, value) for label, value in pairs if value is not None and value != ""]
    width = max((len(label) for label, _ in shown), default=0)
    return "\n".join(f"{label:<{width}}  {printable(value)}" for label, value in shown)


def _rest(items: Sequence[object]) -> str:
    return f"\n... and {len(items) - MAX_ROWS:,} more; --json has them all" if len(items) > MAX_ROWS else ""


def listing(title: str, items: Sequence[str] | None) -> Block:
    if not items:
        return None
    return "\n  ".join([f"{title}:", *map(printable, items[:MAX_ROWS])]) + _rest(items)


def rows(cells: Sequence[Sequence[object]], headers: Sequence[str], right: Iterable[int] = ()) -> Block:
    if not cells:
        return None
    return table([[_clipped(cell) for cell in row] for row in cells[:MAX_ROWS]], headers, right) + _rest(
        cells
    )


def _clipped(cell: object) -> object:
    """Fused layers have names of any length, which would widen every row."""
    if isinstance(cell, str) and len(cell) > _MAX_CELL:
        return f"{cell[: _MAX_CELL // 2]} ... {cell[-_MAX_CELL // 2 + 5 :]}"
    return cell


def placement(found: Facts) -> Block:
    layers = found["layers"]
    cells = [((layer["device"] or "?").upper(), layer["type"] or "?", layer["name"]) for layer in layers]
    among = f" (of which {count(found['reformats'], 'reformat')})" if found["reformats"] else ""
    if found["detailed"]:
        summary = (
            f"{count(found['dla_subgraphs'], 'DLA subgraph')}, "
            f"{count(found['gpu_layers'], 'working GPU layer')}{among}, "
            f"{count(found['handovers'], 'hand-over')} between DLA and GPU."
        )
    else:
        summary = (
            f"{count(len(layers), 'layer')}{among}. The engine keeps only names, so devices, "
            "subgraphs and hand-overs are unknown:\nForeignNode in a name is no proof of DLA. Rebuild with "
            "`trtexec --profilingVerbosity=detailed` or `dlarun build`."
        )
    return joined([rows(cells, ("device", "type", "layer")), summary])


def layer_times(layers: Sequence[Facts]) -> Block:
    total = sum(layer["ms"] or 0 for layer in layers)
    cells = [
        ("?", None, layer["name"])
        if layer["ms"] is None
        else (f"{layer['ms']:.4f}", f"{layer['ms'] / total:.1%}" if total > 0 else None, layer["name"])
        for layer in layers
    ]
    return rows(cells, ("ms", "share", "layer"), right=(0, 1))
