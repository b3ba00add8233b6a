"""One party's table: which rows count, what it says about them, and its examples."""

from __future__ import annotations

import logging
import math
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedopt import seeds
from fedopt.data.description import Description
from fedopt.data.examples import TensorExamples
from fedopt.data.population import grouped
from fedopt.data.sources.table import disclosure
from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.encoding import encode, encode_weights
from fedopt.data.sources.table.reading import read_sheet
from fedopt.data.sources.table.schema import (
    MOST_CATEGORIES,
    MOST_GUESSED_CLASSES,
    ColumnSummary,
    Kind,
    LabelSummary,
    Scale,
    SiteSummary,
)
from fedopt.data.sources.table.settings import TableSettings
from fedopt.data.sources.table.sheet import Request, Sheet
from fedopt.data.sources.table.words import in_order, is_number, listed, name_key, value_key

_SPLITS = {"train": 0, "training": 0, "test": 1, "testing": 1}
_TOTALS = {"total", "totals", "grand total", "sum", "total:", "sum:"}

log = logging.getLogger(__name__)


class TableSite:
    def __init__(self, settings: TableSettings, path: Path, name: str | None, seed: int) -> None:
        self._settings, self._name, self._seed = settings, name, seed
        self._origin = str(path) if name is None else f"site {name!r} ({path})"
        self.sheet = read_sheet(path, Request(settings, self._origin, [settings.label]))
        self._leave_out(_totals(self.sheet), "for being totals")
        self._leave_out(self._gaps(self.sheet.column(settings.label)), "for lack of a label")
        if settings.incomplete == "drop":
            gaps = np.zeros(len(self.sheet), bool)
            for column in self._features():
                gaps |= self._gaps(column)
            self._leave_out(gaps, "for a missing value")

    def summary(self) -> dict[str, object]:
        settings, sheet = self._settings, self.sheet
        if sheet.unnamed and settings.features is None:
            log.warning("%s: leaving out %d column(s) without a name", self._origin, sheet.unnamed)
        weight = None
        if settings.weight is not None:
            weights = sheet.column(settings.weight).weights()
            weight = disclosure.moments(weights, self._training, settings.min_count)
        features = self._features()
        summaries = zip(features, sheet.map(self._column_summary, features), strict=True)
        summary = SiteSummary(
            label=self._label_summary(),
            columns={column.name: own for column, own in summaries},
            weight=weight,
            ignored=tuple(name for name in settings.ignore if name_key(name) in sheet.names),
        )
        return summary.dump()

    def examples(self, description: Description) -> tuple[TensorExamples, TensorExamples | None]:
        train, test = encode(self.sheet, description, [self._training, self._testing])
        if (weight := self._settings.weight) is not None:
            train = train._replace(
                weights=encode_weights(self.sheet.column(weight), description, self._training)
            )
        return TensorExamples(train), TensorExamples(test) if len(test.targets) else None

    @cached_property
    def owners(self) -> tuple[np.ndarray, list[str]]:
        """Each row's site, and the sites' names in order."""
        if self._name is not None or self._settings.site_column is None:
            return np.zeros(len(self.sheet), np.int64), [self._name or ""]
        column = self.sheet.column(self._settings.site_column)
        names = sorted(column.coded.spellings)
        owners, _ = column.lookup({value_key(name): place for place, name in enumerate(names)})
        if (owners < 0).any():
            raise column.refusal(int(owners.argmin()), "names no site", "Fill it in")
        return owners, names

    @cached_property
    def held(self) -> np.ndarray:
        """Which rows are for testing."""
        settings, held = self._settings, np.zeros(len(self.sheet), bool)
        if settings.split_column is not None:
            column = self.sheet.column(settings.split_column)
            sides, _ = column.lookup(_SPLITS)
            if (sides < 0).any():
                raise column.refusal(int(sides.argmin()), "is neither train nor test", "Correct it")
            return np.asarray(sides == 1)
        if settings.held_fraction:
            owners, names = self.owners
            shares = (
                np.split(grouped(owners), np.bincount(owners).cumsum()[:-1])
                if names[1:]
                else [np.arange(len(held))]
            )
            for rows in shares:
                held[rows[self._draw(rows)]] = True
        return held

    def _draw(self, rows: np.ndarray) -> np.ndarray:
        """A site's test rows, by its own rows and the seed alone. One always stays to train on."""
        settings = self._settings
        rounded = math.floor if settings.split_seed is None else math.ceil  # scikit-learn rounds up
        count = min(rounded(round(len(rows) * settings.held_fraction, 9)), max(len(rows) - 1, 0))
        if settings.split_seed is None or not count:
            return seeds.generator(self._seed, "test rows", len(rows)).choice(len(rows), count, replace=False)

        from sklearn.model_selection import train_test_split

        strata = self._strata[rows] if self._strata is not None else None
        if strata is not None:
            sizes = np.unique(strata, return_counts=True)[1]
            if sizes.min() <= 2 or len(sizes) > min(count, len(rows) - count):
                strata = None
        places = np.arange(len(rows))
        split = train_test_split(places, test_size=count, random_state=settings.split_seed, stratify=strata)
        return np.asarray(split[1])

    @cached_property
    def _strata(self) -> np.ndarray | None:
        settings, column = self._settings, self.sheet.column(self._settings.label)
        if not self._discrete:
            return None
        names = settings.classes or sorted(column.coded.spellings, key=in_order)
        return column.lookup(settings.class_places(names))[0]

    @cached_property
    def _training(self) -> np.ndarray:
        return np.flatnonzero(~self.held)

    @cached_property
    def _testing(self) -> np.ndarray:
        return np.flatnonzero(self.held)

    def _leave_out(self, rows: np.ndarray, reason: str) -> None:
        if rows.any():
            log.warning("%s: leaving out %d of %d rows, %s", self._origin, rows.sum(), len(rows), reason)
            self.sheet = self.sheet.where(~rows)

    def _features(self) -> list[Column]:
        settings, sheet = self._settings, self.sheet
        if settings.features is not None:
            return [sheet.column(name) for name in settings.features]
        for name in [
            *settings.categorical,
            *(settings.missing if isinstance(settings.missing, dict) else ()),
        ]:
            sheet.column(name)
        unused = settings.ignored | self._identifiers | set(map(name_key, settings.roles.values()))
        return [sheet.column(name) for key, name in sheet.names.items() if key not in unused]

    @cached_property
    def _identifiers(self) -> set[str]:
        settings, found = self._settings, set()
        spoken_for = {*settings.ignored, *settings.declarations, *map(name_key, settings.roles.values())}
        for key, name in self.sheet.names.items():
            if key not in spoken_for and disclosure.named_as_identifier(self.sheet.column(name)):
                found.add(key)
                log.warning(
                    "%s: leaving out the column %r, named like an identifier or free text. "
                    "To use it, list it under data.categorical or data.features",
                    self._origin,
                    name,
                )
        return found

    def _kind(self, column: Column) -> Kind:
        settings, key = self._settings, name_key(column.name)
        if key == name_key(settings.label):
            task = settings.wanted_task
            return column.kind if task == "auto" else "number" if task == "regression" else "text"
        said = settings.declarations.get(key, "auto")
        if said == "auto":
            return column.kind
        return "number" if said == "number" or isinstance(said, Scale) else "text"

    def _gaps(self, column: Column) -> np.ndarray:
        if self._kind(column) == "number":
            return np.isnan(column.numbers)
        # A boundless column is about to be left out, or refused if it is the label.
        return np.zeros(len(self.sheet), bool) if column.boundless else np.asarray(column.coded.codes < 0)

    def _column_summary(self, column: Column) -> ColumnSummary:
        settings, kind = self._settings, self._kind(column)
        said = settings.declarations.get(name_key(column.name), "auto")
        if not isinstance(said, str):  # declared in full, so there is nothing to say
            return ColumnSummary(kind="empty")
        if kind == "number":
            moments = disclosure.moments(column.numbers, self._training, settings.min_count)
            return ColumnSummary(kind="number", moments=moments)
        values = disclosure.categories(column, self._testing, settings.min_count, vouched=said == "category")
        if said == "auto" and values and any(map(is_number, column.coded.keys)):
            log.warning("%s: the column %r has numbers among its categories", self._origin, column.name)
        return ColumnSummary(kind=kind, categories=values)

    @cached_property
    def _discrete(self) -> bool:
        column = self.sheet.column(self._settings.label)
        if self._kind(column) != "number":
            return True
        if self._settings.wanted_task == "regression" or (column.numbers % 1).any():
            return False
        return len(pa.array(column.numbers).unique()) <= MOST_GUESSED_CLASSES

    def _label_summary(self) -> LabelSummary:
        settings, column = self._settings, self.sheet.column(self._settings.label)
        kind, names, moments = self._kind(column), tuple(settings.classes or ()), None
        if kind == "number" and settings.label_scale is None:
            moments = disclosure.moments(column.numbers, self._training, settings.min_count)
        if self._discrete and not names:
            if column.boundless or len(column.coded.keys) > MOST_CATEGORIES:
                raise self.sheet.request.refusal(
                    f"the label {column.name!r} has over {MOST_CATEGORIES:,} classes. Is it the right column?"
                )
            names = disclosure.classes(column, settings.min_count)
            if kind == "text" and (rare := disclosure.rare(column, settings.min_count)):
                log.warning("%s: few rows have the class %s. Is it misspelt?", self._origin, listed(rare))
        counts: tuple[int, ...] = ()
        if settings.share_class_counts and names:
            places, _ = column.lookup(settings.class_places(names))
            counts = tuple(np.bincount(places[self._training] + 1, minlength=len(names) + 1)[1:].tolist())
        return LabelSummary(
            kind=kind, moments=moments, categories=names, discrete=self._discrete, counts=counts
        )


def _totals(sheet: Sheet) -> np.ndarray:
    """A last row that starts with `Total`, where no other row does."""
    totals = np.zeros(len(sheet), bool)
    if len(sheet) > 1 and sheet.names:
        cells = sheet.cells(next(iter(sheet.names)))
        if value_key(str(last := cells[-1].as_py())) in _TOTALS:
            totals[-1] = cells.index(last).as_py() == len(sheet) - 1
    return totals
