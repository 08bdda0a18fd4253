"""The look that every plot shares, and its way into a page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dlarun.reporting.results import Row
from dlarun.reporting.text import printable

INK, GREY = "#1f2933", "#7b8794"
# Okabe and Ito's palette, which colour-blind readers can tell apart, and three more for long lists.
PALETTE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#f0e442",
    "#52606d",
    "#9aa5b1",
    "#6a51a3",
)
_BACKENDS = dict(zip(("tensorrt", "hybrid", "standalone", "gpu", "fallback"), PALETTE, strict=False))
_WIDTH_IN, _CHARACTER_IN, _LONGEST_LABEL = 10.5, 0.075, 60
_STYLE = {
    "svg.fonttype": "none",  # text stays text: small, searchable, and in any script
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "Helvetica", "DejaVu Sans"],
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": "#cbd2d9",
    "axes.labelcolor": "#52606d",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "xtick.color": "#52606d",
    "ytick.left": False,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.2,
    "legend.handletextpad": 0.5,
}


@contextmanager
def house_style() -> Iterator[None]:
    """Ignores the user's matplotlibrc, which may ask for TeX, and restores it afterwards."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws them, with its own fonts
        yield


def colour(row: Row) -> str:
    return _BACKENDS.get(row["backend"], GREY)


def hatch(row: Row) -> str | None:
    return "////" if row["emulated"] else None


def tagged(name: str, row: Row) -> str:
    text = printable(name)
    text = text if len(text) <= _LONGEST_LABEL else f"{text[:28]}...{text[-28:]}"
    return f"{text} (emulated)" if row["emulated"] else text


def lanes(labels: Sequence[str], x_label: str, lane_in: float = 0.36) -> Axes:
    """Axes with a horizontal lane for each label, from the top down, and room for a legend above."""
    height, left = 0.85 + lane_in * len(labels), max(1.6, 0.2 + _CHARACTER_IN * max(map(len, labels)))
    box = (left / _WIDTH_IN, 0.5 / height, 1 - (left + 0.3) / _WIDTH_IN, 1 - 0.85 / height)
    axes: Axes = Figure(figsize=(_WIDTH_IN, height)).add_axes(box)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(x_label)
    axes.grid(axis="x")
    return axes


def swatch(fill: str, pattern: str | None = None) -> Patch:
    return Patch(facecolor=fill, edgecolor="white", hatch=pattern, linewidth=0)


def add_legend(axes: Axes, keys: dict[str, Artist]) -> None:
    axes.legend(
        list(keys.values()),
        list(keys),
        ncols=len(keys),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
    )


def to_svg(axes: Axes, name: str) -> str:
    """Markup to put straight into HTML. `name` keeps its ids apart from those of other plots."""
    text, figure = io.StringIO(), axes.figure
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
