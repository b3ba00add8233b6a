"""Finds the column of people where its name does not say so beyond doubt."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

import numpy as np

from fedopt.core.errors import InputError
from fedopt.data.sources.table import disclosure
from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.sheet import Sheet

SAMPLED_ROWS, COMPARED_COLUMNS = 20_000, 24
EDGE_COLUMNS = 25  # in a wide table, identifiers stand among the first or the last
PAIRS = 4  # at most, for each value, so that a common one such as 0 does not decide
LEAST_Z = 4  # standard errors


def likely_person(sheet: Sheet, names: Collection[str], features: Collection[str]) -> str | None:
    """The column of `names` in which one value's rows are far more alike than those of neighbouring values.

    Neighbours tell an identifier from a quantity such as age, where rows of nearby values are alike too.
    `features` are the keys of the columns that the settings declare as such.
    """
    settings, keys, rng = sheet.request.settings, list(sheet.names), np.random.default_rng(0)
    if len(sheet) > SAMPLED_ROWS:
        sheet = sheet.where(rng.random(len(sheet)) < SAMPLED_ROWS / len(sheet))
    searched = {*keys[:EDGE_COLUMNS], *keys[-EDGE_COLUMNS:], *settings.ignored}
    likeness, order, found = _Likeness(sheet), rng.permutation(len(sheet)), []
    for key in filter(searched.__contains__, names):
        column = sheet.column(key)
        if (values := _identifiers(column)) is None:
            continue
        first, second, neighbour, repeated = _pairs(values, order)
        if repeated <= disclosure.FEW_VALUES:
            continue
        steady, compared = likeness.steady_columns(first, second, neighbour, key)
        unused = key not in features and (
            key in settings.ignored
            or settings.features is not None
            or (column.kind == "text" and column.distinct > disclosure.most_categories(len(sheet)))
        )
        if len(steady) >= (max(2, compared / 4) if unused else max(3, compared / 2)):
            found.append((not unused, -len(steady), sum(steady), column.name))
    return min(found)[-1] if found else None


def named_once(sheet: Sheet, person: str) -> int | None:
    """A row left blank because its person is named above it, as merged cells are saved. None if none is."""
    hashes = sheet.column(person).hashes
    blank, named = np.flatnonzero(hashes == 0), hashes[hashes != 0]
    if not (len(blank) and len(named) > 1 and hashes[0]) or (named[1:] == named[:-1]).any():
        return None
    if 2 * len(blank) >= len(sheet) and len(np.unique(named)) == len(named):
        return int(blank[0])
    others = np.random.default_rng(0).integers(len(sheet), size=len(blank))
    steady, _ = _Likeness(sheet).steady_columns(blank, blank - 1, others, "")
    return int(blank[0]) if len(steady) >= 2 else None


class _Likeness:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet

    def steady_columns(
        self, rows: np.ndarray, alike: np.ndarray, others: np.ndarray, skipped: str
    ) -> tuple[list[float], int]:
        """For each column in which `rows` differ from `alike` half as much as from `others`, or less: how
        much. And the number of columns that vary at all."""
        steady, compared = [], 0
        for key, (values, ordered) in self._columns.items():
            within, between = (np.abs(values[rows] - values[each]) for each in (alike, others))
            if not ordered:
                within, between = np.sign(within), np.sign(between)
            gains = (between - within)[known := ~np.isnan(within + between)]
            if key != skipped and between[known].any():
                compared += 1
                ratio = within[known].sum() / between[known].sum()
                if ratio <= 0.5 and gains.sum() > LEAST_Z * math.sqrt(np.square(gains).sum()):
                    steady.append(float(ratio))
        return steady, compared

    @cached_property
    def _columns(self) -> dict[str, tuple[np.ndarray, bool]]:
        """Some columns' values, and whether they have an order. Numbers are ranked, against outliers."""
        sheet, columns = self._sheet, {}
        keys = sorted(sheet.names.keys() - sheet.repeated - sheet.request.settings.ignored)
        for key in keys[:: max(1, math.ceil(len(keys) / COMPARED_COLUMNS))]:
            with suppress(InputError):  # it is reported when the column is used
                if (column := sheet.column(key)).kind == "number":
                    ranks = np.searchsorted(np.sort(column.numbers), column.numbers)
                    columns[key] = np.where(np.isnan(column.numbers), np.nan, ranks), True
                elif not column.high_cardinality:
                    columns[key] = np.where(column.coded.codes < 0, np.nan, column.coded.codes), False
        return columns


def _pairs(values: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Rows, others of the same value and others of the next value; and how many values repeat."""
    rows = order[~np.isnan(values[order])]
    rows = rows[np.argsort(values[rows], kind="stable")]
    _, starts, value, sizes = np.unique(values[rows], True, True, True)
    place = np.arange(len(rows)) - starts[value]
    seconds = np.flatnonzero((place % 2 == 1) & (place < 2 * PAIRS) & (value + 1 < len(starts)))
    following = value[seconds] + 1
    neighbours = starts[following] + place[seconds] % sizes[following]
    return rows[seconds - 1], rows[seconds], rows[neighbours], int((sizes > 1).sum())


def _identifiers(column: Column) -> np.ndarray | None:
    """A number for each row's value, if the column holds whole numbers or text other than dates."""
    if column.is_date:
        return None
    with suppress(InputError):  # codes such as `12a` are text
        if column.kind == "number":
            return None if (column.numbers % 1 > 0).any() else column.numbers
    if column.kind == "empty":
        return None
    return np.where(column.hashes, column.hashes, np.nan)
