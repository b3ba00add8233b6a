"""Decides what a summary may say about a column. Nothing else about a site's rows leaves it."""

import re

import numpy as np

from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.numerals import DATE
from fedopt.data.sources.table.schema import MOST_CATEGORIES, Moments
from fedopt.data.sources.table.words import in_order, name_key

_KEYS = {"id", "uuid", "guid", "mrn", "ssn"}
_PEOPLE = {"patient", "subject", "participant", "person", "customer", "user", "member", "employee"}
_PERSONAL = {"name", "surname", "firstname", "lastname", "username", "email", "phone", "address", "postcode"}
_PROSE = {"note", "notes", "comment", "comments", "remarks"}
_CODE = re.compile(rf"^({DATE})$|@|\d{{6}}")


def named_as_identifier(column: Column) -> bool:
    words = re.findall(r"[^\W\d_]+|#", name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name))) or [""]
    numbered = len(words) > 1 and words[-1] in ("no", "nr", "number", "#") and words[-2] in _PEOPLE
    if words[-1] in _KEYS or numbered or words[-1].removesuffix("id") in _PEOPLE - {words[-1]}:
        return True
    return words[-1] in _PEOPLE | _PERSONAL | _PROSE and column.kind == "text"


def moments(values: np.ndarray, rows: np.ndarray, min_count: int) -> Moments | None:
    """None for too few values: the mean and variance of two give both away."""
    values = values.take(rows)
    if (gaps := np.isnan(values)).any():
        values = values[~gaps]
    if len(values) < min_count:
        return None
    mean = float(values.mean())
    values -= mean
    return Moments(count=len(values), mean=mean, variance=float(np.square(values, out=values).mean()))


def categories(column: Column, held: np.ndarray, min_count: int, vouched: bool) -> tuple[str, ...]:
    """The values that enough rows share, or none if the column looks like identifiers or free text.

    A column that the settings vouch for may have more values, and odder ones, but no rarer ones.
    """
    if column.boundless:
        return ()
    counts = _counts(column, held)
    total = sum(counts.values())
    # Identifiers repeat too, where a person has several rows; but there are many of them.
    if len(counts) > (MOST_CATEGORIES if vouched else min(100, max(12, total // 20))):
        return ()
    if not vouched and 2 * sum(map(_is_code_or_prose, counts)) > len(counts):
        return ()
    shared = [value for value, count in counts.items() if count >= min_count and len(value) <= 200]
    return tuple(sorted((v for v in shared if vouched or not _is_code_or_prose(v)), key=in_order))


def classes(column: Column, min_count: int) -> tuple[str, ...]:
    """The label's values. Rare ones are needed too, so they leave if the label plainly holds classes."""
    counts = _counts(column)
    common = sum(count for count in counts.values() if count >= min_count)
    plain = 2 * common > sum(counts.values())
    named = [v for v, count in counts.items() if count >= min_count or (plain and not _is_code_or_prose(v))]
    return tuple(sorted((value for value in named if len(value) <= 200), key=in_order))


def rare(column: Column, min_count: int) -> list[str]:
    return [value for value, count in _counts(column).items() if count < min_count]


def _counts(column: Column, held: np.ndarray | None = None) -> dict[str, int]:
    """How many rows have each value, less the rows `held` for testing."""
    coded = column.coded
    counts = coded.counts
    if held is not None:
        counts = (counts - np.bincount(coded.codes.take(held) + 1, minlength=len(counts) + 1)[1:]).tolist()
    return {value: count for value, count in zip(coded.spellings, counts, strict=True) if count}


def _is_code_or_prose(value: str) -> bool:
    return len(value) > 60 or value.count(" ") > 5 or _CODE.search(value.lower()) is not None
