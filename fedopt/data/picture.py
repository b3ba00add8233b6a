"""Draws who holds what. It imports no torch, so a report can use it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

MOST_TICKS = 30


def draw(axes: Any, holdings: Mapping[str, Any]) -> None:
    """On matplotlib axes: a heat map of classes by clients or, without classes, bars of clients' sizes."""
    names, classes = holdings["names"], holdings["classes"]
    if classes:
        counts = np.ma.masked_equal(np.array(holdings["counts"]).T, 0)
        image = axes.imshow(counts, aspect="auto", cmap="viridis_r", vmin=0, interpolation="nearest")
        axes.figure.colorbar(image, ax=axes, label="examples (white: none)")
        axes.set_yticks(*_ticks(classes), parse_math=False)
        axes.set_ylabel("class")
    else:
        axes.bar(range(len(names)), holdings["sizes"], width=0.9)
        axes.set_ylabel("examples")
    places, labels = _ticks(names)
    axes.set_xticks(places, labels, rotation=90 if max(map(len, labels)) > 2 else 0, parse_math=False)
    sampled = f" ({len(names)} of {holdings['clients']:,})" if len(names) < holdings["clients"] else ""
    axes.set_xlabel(f"client{sampled}")


def _ticks(names: list[str]) -> tuple[list[int], list[str]]:
    step = next(step for step in (1, 2, 5, 10, len(names)) if len(names) <= step * MOST_TICKS)
    return list(range(0, len(names), step)), [name[:24] for name in names[::step]]
