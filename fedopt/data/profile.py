"""What `fedopt describe` learns of a site: each column's rows, divided into cells of enough people.

Every row lies in exactly one cell, so no small count follows from subtracting cells from the total.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from fedopt.core.parts import Settings

MIN_COUNT = 3
FEW_NUMBERS = 24  # a column with no more values has a cell for each
COMMON_SHARE = 0.1  # a value that fills so much of a column has a cell too
BINS, FARTHEST_BIN, SMALLEST_BIN_SHARE = 12, 200, 0.002

Count = Annotated[int, Field(ge=0, le=10**12, strict=True)]
Number = Annotated[float, Field(ge=-1e101, le=1e101)]
Name = Annotated[str, StringConstraints(max_length=1000)]


class Cell(Settings):
    """The rows with one `value`, those from `low` to below `high`, the gaps, or other values that are rare.

    A column's first and last bins also hold the few values beyond them.
    """

    kind: Literal["value", "bin", "gaps", "other"]
    count: Count
    value: Number | Name | None = None
    low: Number = 0.0
    high: Number = 0.0
    exact: bool = True  # False: it also counts rows that are too few for a cell of their own

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.kind == "value") == (self.value is None) or (self.kind == "bin" and self.low >= self.high):
            raise ValueError("a cell lacks its value or its edges")
        return self


class ColumnProfile(Settings):
    # date: its numbers are days since 1970.
    # unreadable: numbers with some cells that are none. withheld: it may identify people.
    kind: Literal["number", "date", "text", "empty", "unreadable", "withheld"]
    cells: tuple[Cell, ...] = Field(default=(), max_length=5_000)
    few_gaps: bool = False  # it has gaps, but too few for a cell

    @property
    def gaps(self) -> int:
        return sum(cell.count for cell in self.cells if cell.kind == "gaps")

    @property
    def present(self) -> int:
        return sum(cell.count for cell in self.cells) - self.gaps

    @property
    def spans(self) -> list[tuple[float, float, int]]:
        """The low end, high end and count of each cell of numbers."""
        points = [(c.value, c.value, c.count) for c in self.cells if isinstance(c.value, float)]
        return points + [(c.low, c.high, c.count) for c in self.cells if c.kind == "bin"]

    def share_below(self, edges: np.ndarray) -> np.ndarray:
        """Of the rows in `spans`, with each bin's spread evenly over it."""
        low, high, counts = np.array(self.spans).T
        beyond = edges[:, None] - low
        parts = np.where(high > low, (beyond / np.where(high > low, high - low, 1)).clip(0, 1), beyond > 0)
        return np.asarray(parts @ counts / counts.sum())

    @property
    def median(self) -> float | None:
        """As far as the cells tell."""
        if not (edges := np.unique([edge for span in self.spans for edge in span[:2]])).size:
            return None
        # A single value is a step, so each edge counts both without and with its own rows.
        shares = self.share_below(np.stack([edges, np.nextafter(edges, np.inf)], 1).ravel())
        return float(f"{np.interp(0.5, shares, edges.repeat(2)):.6g}")


class SiteProfile(Settings):
    format: Literal[1] = 1
    min_count: Count = MIN_COUNT
    rows: Count | None = None  # None: too few people to say anything
    label: ColumnProfile | None = None
    columns: dict[Name, ColumnProfile] = Field(default={}, max_length=50_000)
    input_shape: tuple[Count, ...] = Field(default=(), max_length=8)  # of data that has no columns


@dataclass(frozen=True)
class Survey:
    """All the sites' profiles, side by side."""

    sites: dict[str, SiteProfile]
    missing: dict[str, str]  # why each other site has none
    label: str
    columns: dict[
        str, dict[str, ColumnProfile | None]
    ]  # the label too; by site, None where it is not offered
    findings: list[str]


@dataclass(frozen=True)
class Threshold:
    """How many people a cell must cover."""

    least: int
    people: Sequence[np.ndarray] = ()  # each row's person, where that is known; -1 counts as nobody

    def met_by(self, rows: np.ndarray) -> bool:
        def enough(own: np.ndarray) -> bool:
            return int(np.count_nonzero(np.unique(own) >= 0)) >= self.least

        return len(rows) >= self.least and all(
            enough(each[rows[:1000]]) or enough(each[rows]) for each in self.people
        )


@dataclass(frozen=True)
class _Group:
    """A cell with its rows."""

    kind: Literal["value", "bin", "gaps", "other"]
    rows: np.ndarray
    facts: dict[str, object] = field(default_factory=dict)

    def plus(self, others: Sequence[_Group], **facts: object) -> _Group:
        inexact = {"exact": False} if any("exact" in each.facts for each in others) else {}
        rows = np.concatenate([self.rows, *(each.rows for each in others)])
        return replace(self, rows=rows, facts=self.facts | inexact | facts)


def profile_categories(
    codes: np.ndarray, names: Sequence[str | None], own: Threshold, asked: int
) -> ColumnProfile:
    """A column of categories.

    Args:
        codes: for each row, an index into `names`, or -1 for a gap.
        names: None for a value that may not be named.
        own: the site's threshold.
        asked: the study's `min_count`.
    """
    groups = [
        _Group("gaps", rows)
        if code < 0
        else _Group("other", rows)
        if names[code] is None
        else _Group("value", rows, {"value": names[code]})
        for code, rows in _by_value(codes, np.arange(len(codes)))
    ]
    return _profile("text", sorted(groups, key=lambda each: str(each.facts.get("value"))), own, asked)


def profile_numbers(values: np.ndarray, own: Threshold, asked: int) -> ColumnProfile:
    """A column of numbers, with NaN for a gap. The site alone chooses the bins, and so they never vary."""
    known = np.flatnonzero(~np.isnan(values))
    groups = [_Group("gaps", np.flatnonzero(np.isnan(values)))]
    distinct, counts = np.unique(values[known], return_counts=True)
    common = distinct if len(distinct) <= FEW_NUMBERS else distinct[counts >= COMMON_SHARE * len(known)]
    for value in common.tolist():
        if own.met_by(rows := np.flatnonzero(values == value)):
            groups.append(_Group("value", rows, {"value": value + 0.0}))
            known = known[values[known] != value]
    if len(known):
        groups += _binned(values, known, own)
    return _profile("number" if len(distinct) else "empty", groups, own, asked)


def _binned(values: np.ndarray, rows: np.ndarray, own: Threshold) -> list[_Group]:
    low, middle, high = np.quantile(values[rows], [0.025, 0.5, 0.975], method="nearest")
    width = round_width(max((high - low) / BINS, 1e-9 * abs(middle), float(not (values[rows] % 1).any())))
    centre = math.floor(middle / float(width))
    # Rounded first, or 0.3 / 0.1 would fall into the bin below.
    places = np.floor(np.round(values[rows] / float(width), 6))
    places = places.clip(centre - FARTHEST_BIN, centre + FARTHEST_BIN).astype(np.int64)
    points, bins = [], []
    for place, own_rows in _by_value(places, rows):
        if np.ptp(values[own_rows]) == 0 and own.met_by(own_rows):
            points.append(_Group("value", own_rows, {"value": float(values[own_rows[0]])}))
        else:
            bins.append(
                _Group("bin", own_rows, {"low": float(place * width), "high": float((place + 1) * width)})
            )
    merged = _merge_bins(bins, own, SMALLEST_BIN_SHARE * len(rows))
    if len(merged) == 1 < len(bins):  # its edges would be those of single people
        merged = [_Group("other", merged[0].rows)]
    return points + merged


def round_width(least: float) -> Decimal:
    """1, 2 or 5 times a power of ten."""
    power = Decimal(10) ** math.floor(math.log10(least := max(least, 1e-100)))
    return next(step * power for step in (1, 2, 5, 10) if float(step * power) >= least)


def _by_value(keys: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    # Narrow integers are sorted by radix, several times as quickly.
    narrow = (keys - keys.min()).astype(np.min_scalar_type(np.ptp(keys)))
    order = np.argsort(narrow, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order])) + 1
    return zip(keys[order[[0, *starts]]].tolist(), np.split(rows[order], starts), strict=True)


def _merge_bins(bins: Sequence[_Group], threshold: Threshold, fewest_rows: float = 0) -> list[_Group]:
    """Joins neighbours until each is large enough. The outermost take in the tails, but keep their edges."""

    def enough(run: Sequence[_Group]) -> bool:
        rows = np.concatenate([each.rows for each in run])
        return len(rows) >= fewest_rows and threshold.met_by(rows)

    bins = list(bins)
    for end in (0, -1):
        while len(bins) > 1 and not enough([bins[end]]):
            tail = bins.pop(end)
            bins[end] = bins[end].plus([tail])
    merged, run = bins[:1], []
    for each in bins[1:]:
        run.append(each)
        if enough(run):
            alone = len(run) == 1 or threshold.met_by(run[0].rows)
            low = run[0].facts["low"] if alone else merged[-1].facts["high"]
            merged.append(each.plus(run[:-1], low=low))
            run = []
    return merged


def _profile(kind: str, groups: list[_Group], own: Threshold, asked: int) -> ColumnProfile:
    """A study's higher threshold only joins the site's own cells. Cells drawn afresh could be subtracted."""
    groups = [each for each in groups if len(each.rows)]
    had_gaps = any(each.kind == "gaps" for each in groups)
    groups = _without_small(groups, own)
    if asked > own.least:
        groups = _without_small(groups, replace(own, least=asked))
    cells = [{"kind": each.kind, "count": len(each.rows), **each.facts} for each in groups]
    few_gaps = had_gaps and all(each.kind != "gaps" for each in groups)
    return ColumnProfile.model_validate({"kind": kind, "cells": cells, "few_gaps": few_gaps})


def _without_small(groups: Sequence[_Group], threshold: Threshold) -> list[_Group]:
    """Rare values are pooled. Whatever is still too small is counted with the largest cell."""
    bins = _merge_bins([each for each in groups if each.kind == "bin"], threshold)
    kept, rare, small = (list[_Group]() for _ in range(3))
    for group in [*(each for each in groups if each.kind != "bin"), *bins]:
        if group.kind != "other" and threshold.met_by(group.rows):
            kept.append(group)
        else:
            (small if group.kind == "gaps" else rare).append(group)
    if rare:
        pooled = _Group("other", np.arange(0)).plus(rare)
        (kept if threshold.met_by(pooled.rows) else small).append(pooled)
    if small and kept:
        largest = max(range(len(kept)), key=lambda place: len(kept[place].rows))
        kept[largest] = kept[largest].plus(small, exact=False)
    return kept
