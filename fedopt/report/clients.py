"""Figures about clients: what they hold, how well they are served, and how much they count."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedopt.core.text import printable
from fedopt.metrics.names import SPREAD, WORST
from fedopt.report import style
from fedopt.report.sources import client_rows, partition_of
from fedopt.report.view import MOST_PANELS, View, quantity
from fedopt.sweeps.records import Trial
from fedopt.sweeps.scores import Measure

MOST_CLIENTS, MOST_COLUMNS, MOST_DOTS = 100, 200, 200
MEANS = ("mean", "plain-mean")
_AS_CELLS: dict[str, Any] = {"aspect": "auto", "interpolation": "none"}
SHARE_TICKS = ("1/8", "1/4", "1/2", "2/3", "1", "1.5", "2", "4", "8")


def partition_charts(view: View) -> Iterator[style.Chart]:
    distinct: dict[str, tuple[Trial, dict[str, Any]]] = {}
    for trials in view.results.cells():
        if len(distinct) < MOST_PANELS and (held := partition_of(trials[0])):
            distinct.setdefault(json.dumps(held), (trials[0], held))
    if distinct:
        by_condition = len({view.condition(trial) for trial, _ in distinct.values()}) == len(distinct)
        titled = {view.condition(t) if by_condition else view.title(t): held for t, held in distinct.values()}
        caption = "Training examples that each client holds, for the first seed."
        if any(len(held["names"]) < held["clients"] for held in titled.values()):
            caption += " Large federations are shown by evenly spaced clients."
        yield style.Chart("partition", caption, partition_figure(titled))


def partition_figure(partitions: Mapping[str, Mapping[str, Any]]) -> Figure:
    """A heat map of classes by clients for each title's partition.json; without classes, their sizes."""
    figure, grid = style.panels(list(partitions), height=1.9)
    for axes, held in zip(grid, partitions.values(), strict=True):
        if held["classes"]:
            image = axes.imshow(np.transpose(held["counts"]), cmap="Blues", vmin=0, **_AS_CELLS)
            bar = figure.colorbar(image, ax=axes, pad=0.02, ticks=MaxNLocator(4, integer=True))
            bar.outline.set_visible(False)
            _name_ticks(axes.yaxis, held["classes"], 12)
            axes.set_ylabel("Class")
            axes.tick_params(axis="y", labelsize=7, length=0)
        else:
            axes.bar(range(len(held["sizes"])), held["sizes"], color=style.COLOURS[0])
            axes.set_ylabel("Examples")
        _name_ticks(axes.xaxis, held["names"], 10 if len(held["names"]) <= 10 else 5)
        if max(map(len, held["names"])) > 5:
            axes.tick_params(axis="x", labelrotation=90, labelsize=7)
        axes.set_xlabel("Client")
    if len({tuple(held["classes"]) for held in partitions.values()}) == 1:
        for axes in grid:
            if axes.images and not axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
                axes.tick_params(labelleft=False)
                axes.set_ylabel("")
    return figure


def spread_charts(view: View) -> Iterator[style.Chart]:
    metric = view.metric.removesuffix(WORST).removesuffix(SPREAD)
    split = "unseen" if view.measure.split == "unseen" else "test"
    for suffix, conditions in view.pages():
        scores = {
            condition: [
                _client_scores(view.cell(variant, condition), split, metric) * view.scale
                for variant in view.variants
            ]
            for condition in conditions
        }
        if scores := {condition: own for condition, own in scores.items() if any(map(len, own))}:
            figure, grid = style.panels(list(scores), min(12, 0.5 + 0.3 * len(view.variants)), sharey=True)
            for axes, own in zip(grid, scores.values(), strict=True):
                _draw_boxes(axes, own)
                axes.set_yticks(
                    range(len(own)), [style.typeset(name, 28) for name in view.variants], parse_math=True
                )
                axes.set_ylim(len(own) - 0.5, -0.5)
            style.label_edges(
                grid, quantity(Measure(metric, "unseen" if split == "unseen" else "local_test")), ""
            )
            caption = (
                "Each client's figure on its own test data at the last round, over all seeds. It is of the "
                "client's own model under a personalised method, and else of the server's. Boxes span the "
                f"quartiles, whiskers the worst to the best client; dots are clients ({MOST_DOTS} at most)."
            )
            yield style.Chart(f"clients{suffix}", caption, figure)


def weight_charts(view: View) -> Iterator[style.Chart]:
    cells = (view.cell(variant, condition) for variant in view.variants for condition in view.conditions)
    firsts = [trials[0] for trials in cells if trials]
    if len(firsts) > MOST_PANELS:
        # The weights of a mean only repeat the partition.
        firsts = [trial for trial in firsts if not _takes_a_mean(trial)] or firsts
    logs = ((trial, client_rows(trial, "weights")) for trial in firsts)
    weighted = ((view.title(trial), relative_weights(rows)) for trial, rows in logs if rows)
    room = MOST_PANELS - MOST_PANELS % len(view.conditions)  # whole variants
    shown = dict(itertools.islice(weighted, room or MOST_PANELS))
    if not shown:
        return
    with np.errstate(divide="ignore"):
        logarithms = [np.log2(shares).clip(-3, 3) for _, _, shares in shown.values()]
    limit = max(0.6, np.nanquantile(np.abs(np.concatenate([own.ravel() for own in logarithms])), 0.99))
    colours = colormaps["RdBu"].with_extremes(bad="#d0d0d0")
    figure, grid = style.panels(list(shown), height=1.9)
    for axes, (names, rounds, _), values in zip(grid, shown.values(), logarithms, strict=True):
        extent = (0.5, rounds + 0.5, len(names) - 0.5, -0.5)
        image = axes.imshow(values, cmap=colours, vmin=-limit, vmax=limit, extent=extent, **_AS_CELLS)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        _name_ticks(axes.yaxis, names, 10)
        axes.tick_params(axis="y", labelsize=7, length=0)
    style.label_edges(grid, "Round", "Client")
    bar = figure.colorbar(image, ax=grid, pad=0.02, aspect=20 + 2 * len(grid), extend="both")
    ticks = {at: text for text in SHARE_TICKS if abs(at := math.log2(Fraction(text))) <= limit}
    ticks[0] = "equal"
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    bar.set_label("Weight, in equal shares")
    caption = (
        "Each client's weight in the aggregate, for the first seed: red is less than an equal share, blue is "
        f"more, and grey means that it did not take part. At most {MOST_PANELS} runs and the "
        f"{MOST_CLIENTS} most frequent clients are shown."
    )
    yield style.Chart("weights", caption, figure)


def relative_weights(rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], int, np.ndarray]:
    """The clients' names, the last round, and a matrix of clients by rounds in which 1 is an equal share.

    In a long run, each column is the mean of several rounds.
    """
    frequent = Counter(name for row in rows for name in row["clients"]).most_common(MOST_CLIENTS)
    names = sorted((name for name, _ in frequent), key=lambda name: (len(name) * name.isdigit(), name))
    places, rounds = {name: place for place, name in enumerate(names)}, rows[-1]["round"]
    sums, counts = np.zeros((2, len(names), min(rounds, MOST_COLUMNS)))
    for row in rows:
        column = (row["round"] - 1) * sums.shape[1] // rounds
        for name, weight in zip(row["clients"], row["weights"], strict=True):
            if name in places and weight is not None:
                sums[places[name], column] += weight * len(row["clients"])
                counts[places[name], column] += 1
    return names, rounds, sums / np.where(counts, counts, np.nan)


def _takes_a_mean(trial: Trial) -> bool:
    return trial.settings.get("server", {}).get("aggregator", {}).get("name") in MEANS


def _client_scores(trials: Sequence[Trial], split: str, metric: str) -> np.ndarray:
    stable = [trial for trial in trials if trial.outcome.status != "diverged"]
    rows = [row for trial in stable for row in client_rows(trial, split, last=True)]
    values = [own.get(metric) for row in rows for own in row[split].values()]
    return np.sort([value for value in values if value is not None])


def _draw_boxes(axes: Axes, scores: Sequence[np.ndarray]) -> None:
    jitter = np.random.default_rng(0).uniform(-0.22, 0.22, MOST_DOTS)
    for place, values in enumerate(scores):
        if len(values):
            colour = style.line_style(place)["color"]
            dots = values[np.linspace(0, len(values) - 1, min(len(values), MOST_DOTS)).round().astype(int)]
            axes.scatter(dots, place + jitter[: len(dots)], s=7, color=colour, alpha=0.45, linewidths=0)
            worst, lower, median, upper, best = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
            axes.barh(place, upper - lower, 0.6, lower, fill=False, edgecolor=colour, linewidth=0.9)
            axes.hlines([place, place], [worst, upper], [lower, best], color=colour, linewidth=0.9)
            axes.vlines(median, place - 0.3, place + 0.3, color=colour, linewidth=1.8)
    axes.use_sticky_edges = False
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _name_ticks(axis: Axis, names: Sequence[str], most: int) -> None:
    places = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(places, [printable(names[place], 16) for place in places])
