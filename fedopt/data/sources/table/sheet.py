"""A table as it was read: named columns, not yet taken for numbers or categories."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.core.errors import suggest
from fedopt.core.threads import Done, Job
from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.normalize import LONGEST_NAME, name_key
from fedopt.data.sources.table.numerals import decimal_marks, joined
from fedopt.data.sources.table.request import ReadRequest
from fedopt.data.sources.table.settings import TableSettings

_ROW_NUMBERS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # as pandas and R save an index


class Sheet:
    """Each column holds text or numbers, with null for an empty cell."""

    def __init__(
        self, request: ReadRequest, names: Sequence[str], columns: Sequence[pa.Array], delimiter: str = ""
    ) -> None:
        self.request, self.delimiter = request, delimiter
        self.rows = np.arange(len(columns[0]) if columns else 0)  # their numbers when the sheet was read
        request.check_size(len(self.rows), len(columns))
        self._locate: Callable[[int], str] = lambda row: f"row {row + 1}"
        self._kept: pa.Array | None = None
        self._all = list(columns)
        self._cells: dict[str, pa.Array] = {}
        self._columns: dict[str, Column] = {}
        self.repeated: set[str] = set()
        self.names: dict[str, str] = {}  # by key
        self.unnamed = 0
        for name, cells in zip(names, columns, strict=True):
            if len(name) > LONGEST_NAME:
                raise request.error(f"a column's name is over {LONGEST_NAME:,} characters long")
            if _ROW_NUMBERS.fullmatch(name):
                self.unnamed += not pc.all(_empty(cells), min_count=0).as_py()
            elif (key := name_key(name)) in self.names:
                self.repeated.add(key)
            else:
                self.names[key], self._cells[key] = name, cells

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Column:
        key = name_key(name)
        if key in self.repeated:
            raise self.request.error(
                f"it has two columns named {name!r}. Rename one, or list it under data.ignore"
            )
        if key not in self.names:
            public = f"it has no column {name!r}"
            raise self.request.error(f"{public}. {suggest(name, self.names.values()):.600}", public)
        if key not in self._columns:
            self._columns[key] = Column(
                self.request,
                self.names[key],
                self.cells(key),
                self.delimiter,
                self.decimal_marks,
                self.usual_mark,
                self.locator(),
            )
        return self._columns[key]

    def cells(self, key: str) -> pa.Array:
        cells = self._cells[key]
        return cells if self._kept is None else cells.filter(self._kept)

    def keep(self, keys: Collection[str]) -> None:
        """Forget every other column, as if the file never had it."""
        self.names = {key: name for key, name in self.names.items() if key in keys}
        self._cells = {key: self._cells[key] for key in self.names}
        self._columns, self.repeated = {}, self.repeated & self.names.keys()
        vars(self).pop("decimal_marks", None)

    def map(self, work: Callable[[Job], Done], jobs: Iterable[Job]) -> list[Done]:
        """On several threads if the sheet is long enough to gain from them."""
        if len(self) < 50_000:
            return list(map(work, jobs))
        with ThreadPoolExecutor(min(4, pa.cpu_count())) as pool:
            return list(pool.map(work, jobs))

    def locator(self) -> Callable[[int], str]:
        """A function from a row's number to where it is in the file, for messages."""
        locate, rows = self._locate, self.rows
        return lambda row: locate(int(rows[row]))

    def where(self, keep: np.ndarray) -> Sheet:
        if keep.all():
            return self
        sheet = copy.copy(self)
        sheet.rows, sheet._columns = self.rows[keep], {}
        kept = np.zeros(len(self._all[0]), bool)
        kept[sheet.rows] = True
        sheet._kept = pa.array(kept)
        return sheet

    def read_as(self, settings: TableSettings) -> Sheet:
        """The same cells, taken for numbers, categories and gaps by other `settings`."""
        sheet = copy.copy(self)
        sheet.request, sheet._columns = replace(self.request, settings=settings), {}
        return sheet

    def without_blank_rows(self, locate: Callable[[int], str]) -> Sheet:
        """`locate` says where a row is in the file, given its number among the rows that are not blank."""
        blank = np.ones(len(self.rows), bool)
        for cells in self._all:
            if blank.any():
                cells = cells if blank.all() else cells.filter(blank)
                blank[blank.copy()] = np.asarray(_empty(cells))
        self._locate = lambda row: locate(row - int(blank[:row].sum()))
        return self.where(~blank)

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that its first rows are certain to use."""
        rows = max(5, 5_000 // max(1, len(self._cells)))
        return decimal_marks(joined(cells[:rows] for cells in self._cells.values() if _is_text(cells)))

    @property
    def usual_mark(self) -> str | None:
        """The decimal mark to try first. None if it could be either."""
        marks = self.decimal_marks
        if self.request.settings.decimal or len(marks) == 1:
            return self.request.settings.decimal or min(marks)
        return "." if self.delimiter == "," or (not marks and self.delimiter != ";") else None


def _empty(cells: pa.Array) -> pa.Array:
    empty = pc.or_(pc.utf8_is_space(cells), pc.equal(cells, "")) if _is_text(cells) else cells.is_nan()
    return empty.fill_null(True)


def _is_text(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type))
