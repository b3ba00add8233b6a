"""A site's table as `fedopt describe` shows it.

No setting of the server's may change which rows a cell counts, or two answers could be subtracted. So all
rows are described, each column is read as what it holds, and the server applies `missing` and `classes` to
the cells that it gets.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedopt.core.errors import InputError
from fedopt.core.files import read_tensors, write_tensors
from fedopt.data.profile import (
    MIN_COUNT,
    Cell,
    ColumnProfile,
    SiteProfile,
    Threshold,
    profile_categories,
    profile_numbers,
)
from fedopt.data.sources.table import disclosure
from fedopt.data.sources.table.consent import Consent
from fedopt.data.sources.table.disclosure import SummaryScope
from fedopt.data.sources.table.normalize import is_number, name_key, value_key
from fedopt.data.sources.table.rows import person_column, person_numbers, row_keys
from fedopt.data.sources.table.settings import TableSettings
from fedopt.data.sources.table.sheet import Sheet

DESCRIBED = "described.safetensors"  # in a site's state: the hashes of the rows that it last described

log = logging.getLogger(__name__)


class TableProfiler:
    def __init__(self, sheet: Sheet, consent: Consent, own: Mapping[str, Any] | None) -> None:
        """`sheet` has all the file's rows. `own` is what a deployed site has set itself."""
        self._asked, self._consent = sheet.request.settings, consent
        given = {key.partition(".")[0] for key in own or ()}
        trusted = {
            "label",
            "decimal",
            "dates",
            *({"group", "site_column"} if own is None else {"group", "missing"} & given),
        }
        self._own = TableSettings.model_construct(**{key: getattr(self._asked, key) for key in trusted})
        self._least = max(MIN_COUNT, min(self._asked.min_count, (own or {}).get("min_count", MIN_COUNT)))
        self.sheet = sheet.read_as(self._own)
        self._person = person_column(self.sheet, ()) if self._own.group is None else self._own.group or None

    def unless_few_are_new(self, state: Path) -> np.ndarray:
        """The rows to describe. If a few were added since the last time, the difference would show them."""
        sheet, file = self.sheet, state / DESCRIBED
        keys = row_keys(sheet, None, sheet.names.keys() - sheet.repeated, np.zeros(len(sheet), np.int64))
        keys, rows = keys.view(np.int64), np.ones(len(sheet), bool)
        if file.exists() and np.isin(before := read_tensors(file)[0]["hashes"].numpy(), keys).all():
            new = np.flatnonzero(~np.isin(keys, before))
            if len(new) and not self._threshold(sheet).met_by(new):
                log.warning("%s: describing it without its %d newest row(s)", sheet.request.origin, len(new))
                rows[new] = False
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_tensors(file, {"hashes": torch.from_numpy(keys[rows])}, {"format": "1"})
        return rows

    def profile(self, names: Iterable[str], rows: np.ndarray | None) -> SiteProfile:
        """The label and the columns of these `names`, over the mask `rows` if there is one."""
        sheet, asked = self.sheet if rows is None else self.sheet.where(rows), self._asked.min_count
        self._consent.require_rows(len(sheet))
        own = self._threshold(sheet)
        if not Threshold(asked, own.people).met_by(np.arange(len(sheet))):
            return SiteProfile(min_count=asked)
        names = [self._asked.label, *names]
        label, *columns = sheet.map(lambda name: self._column(sheet, name, own), names)
        by_name = dict(zip(names[1:], columns, strict=True))
        return SiteProfile(min_count=asked, rows=len(sheet), label=label, columns=by_name)

    def _threshold(self, sheet: Sheet) -> Threshold:
        people = None if self._person is None else person_numbers(sheet.column(self._person))
        return Threshold(self._least, () if people is None else [people])

    def _column(self, sheet: Sheet, name: str, own: Threshold) -> ColumnProfile:
        column, approved, asked = sheet.column(name), self._consent.approves(name), self._asked.min_count
        is_person = name_key(name) == name_key(self._person or "") and disclosure.may_abbreviate_person(name)
        most = disclosure.FEW_VALUES if column.kind == "text" else 0
        if is_person or not self._consent.may_describe(name, most):
            return ColumnProfile(kind="withheld")
        if column.kind != "text":
            # A word that marks a gap is either needed to read the column at all, or changes nothing.
            markers = self._asked.gap_markers(name_key(name))
            words = {*self._own.gap_markers(name_key(name)), *(m for m in markers if not is_number(m))}
            marked = sheet.read_as(self._own.model_construct(**{**dict(self._own), "missing": (*words,)}))
            try:
                profile = profile_numbers(marked.column(name).numbers, own, asked)
                return profile.model_copy(update={"kind": "date"}) if marked.column(name).is_date else profile
            except InputError as error:
                if not approved:
                    log.warning("%s", error)
                    return ColumnProfile(kind="unreadable")
        scope = SummaryScope(np.arange(len(sheet)), list(own.people), own.least)
        if not (named := set(disclosure.categories(column, scope, approved))):
            return ColumnProfile(kind="withheld")
        spellings = [value if value in named else None for value in column.coded.spellings]
        return profile_categories(column.coded.codes, spellings, own, asked)


def as_configured(profile: SiteProfile, settings: TableSettings) -> SiteProfile:
    """With the values under `missing` counted as gaps, and the label's values joined as `classes` says."""
    columns = {
        name: _relabelled(own, settings.gap_markers(name_key(name))) for name, own in profile.columns.items()
    }
    label, classes = profile.label, list(settings.classes or ())
    if label is not None:
        names = {key: classes[index] for key, index in settings.class_indices(classes).items()}
        label = _relabelled(label, settings.gap_markers(name_key(settings.label)) - names.keys(), names)
    return profile.model_copy(update={"label": label, "columns": columns})


def _relabelled(column: ColumnProfile, gaps: frozenset[str], names: Mapping[str, str] = {}) -> ColumnProfile:
    cells: dict[object, Cell] = {}
    for cell in column.cells:
        if cell.kind == "value":
            key = value_key(str(cell.value))
            change = {"kind": "gaps", "value": None} if key in gaps else {"value": names.get(key, cell.value)}
            cell = cell.model_copy(update=change)
        if (same := cells.get(place := (cell.kind, cell.value, cell.low))) is not None:
            cell = cell.model_copy(
                update={"count": cell.count + same.count, "exact": cell.exact and same.exact}
            )
        cells[place] = cell
    return column.model_copy(update={"cells": tuple(cells.values())})
