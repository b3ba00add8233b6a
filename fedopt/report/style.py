"""The look of every figure, and how one is saved. pyplot and its global state are not used."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedopt.core.text import printable

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333", "#999933")
DASHES = ("-", "--", ":", "-.")
MARKERS = "osD^vP<>"
PAGE_INCHES = 7.2  # the text width of a two-column paper
LONGEST_LABEL = 40
_STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.frameon": False,
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "fedopt",
    "savefig.dpi": 200,
}
_UNDATED: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    figure: Figure


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save figures inside this."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page's text is set by the browser, which has the glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def panels(titles: Sequence[str], height: float = 2.3, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A grid of titled axes, as wide as a page."""
    count = len(titles)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (PAGE_INCHES, rows * height + 0.5) if count > 1 else (PAGE_INCHES * 0.72, height + 1.1)
    figure = Figure(size, layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in grid[count:]:
        spare.remove()
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(textwrap.fill(printable(title, 3 * LONGEST_LABEL), 96 // columns))
    return figure, grid[:count]


def label_edges(grid: Sequence[Axes], x: str, y: str) -> None:
    """Name the axes along the left side and under each column."""
    for place, axes in enumerate(grid):
        columns = axes.get_gridspec().ncols  # type: ignore[union-attr]
        axes.set_xlabel(x if place + columns >= len(grid) else "")
        axes.set_ylabel("" if place % columns else y)


def line_style(variant: int, marker: bool = False) -> dict[str, Any]:
    """Keywords for `plot`, by which the variant with this index looks the same in every figure."""
    repeat, colour = divmod(variant, len(COLOURS))
    style = {"color": COLOURS[colour], "linestyle": DASHES[repeat % len(DASHES)]}
    return style | {"marker": MARKERS[variant % len(MARKERS)]} if marker else style


def add_legend(figure: Figure, variants: Sequence[str], markers: bool = False) -> None:
    if not 1 < len(variants) <= len(COLOURS) * len(DASHES):
        return
    names = [printable(name, 2 * LONGEST_LABEL) for name in variants]
    lines = [Line2D([], [], **line_style(place, markers)) for place in range(len(names))]
    fit = max(1, int(figure.get_figwidth() / (0.55 + 0.066 * max(map(len, names)))))
    rows = math.ceil(len(names) / fit)
    figure.legend(lines, names, loc="outside upper center", ncols=math.ceil(len(names) / rows))
    figure.set_figheight(figure.get_figheight() + 0.19 * (rows - 1))


def render(figure: Figure, formats: Iterable[str]) -> dict[str, bytes]:
    """The figure's file in each format. They hold no date, so equal figures give equal bytes."""
    layout = figure.get_layout_engine()
    assert layout is not None
    layout.execute(figure)
    figure.set_layout_engine(None)  # with one, saving draws everything twice
    files = {}
    for kind in formats:
        figure.savefig(buffer := io.BytesIO(), format=kind, metadata=_UNDATED.get(kind))
        files[kind] = buffer.getvalue()
    return files
