"""Finds where a table starts, below any title."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fedopt.data.sources.table.normalize import name_key, tidy

SEARCHED_ROWS = 100


class Header(NamedTuple):
    names: list[str]
    start: int  # the first row of data


def find_header(
    rows: Sequence[Sequence[str]],
    wanted: Collection[str],
    given: Sequence[Sequence[str]],
    first_full_row: bool,
) -> Header | None:
    """The first wide row that names a wanted column, or else the start of a table without a header.

    Args:
        rows: the file's first rows.
        wanted: the keys of columns, one of which the header must name.
        given: the possible lists of column names, if the file may have no header.
        first_full_row: whether to stop at the first row that is as full as any.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    widest = max(filled, default=0)
    known = {name_key(name) for names in given for name in names}
    for number, row in enumerate(rows):
        # A title may mention a column, but it is narrower than the table.
        if 2 * filled[number] > widest or (filled[number] >= 2 and filled[number] + 1 == widest):
            keys = set(map(name_key, row)) - {""}
            if not keys.isdisjoint(wanted) and (not given or 2 * len(keys & known) > len(keys)):
                return Header([tidy(cell) for cell in row], number + 1)
            if first_full_row and filled[number] == widest:
                break
    for names in given:
        for number, row in enumerate(rows):
            fits = len(row) >= len(names) and not any(cell.strip() for cell in row[len(names) :])
            if fits and filled[number] >= min(2, len(names)):
                return Header(list(names), number)
    return None


def widest_row(rows: Sequence[Sequence[str]]) -> list[str]:
    """The likeliest header, for a message."""
    return max(([tidy(cell) for cell in row if cell.strip()] for row in rows), key=len, default=[])
