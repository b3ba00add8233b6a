"""Decides what a summary may say about a column. Nothing else about a site's rows leaves it."""

import re
from typing import NamedTuple

import numpy as np

from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.numerals import DATE
from fedopt.data.sources.table.schema import MOST_CATEGORIES, Moments
from fedopt.data.sources.table.words import in_order, name_key

FEW_VALUES = 12  # more may be people's names, whatever the column is called
_RECORDS = {"mrn", "ssn"}
_KEYS = {"id", "uuid", "guid", *_RECORDS}
_PEOPLE = {"patient", "subject", "participant", "person", "customer", "user", "member", "employee"}
_NAMES = {"name", "surname", "lastname", "username", "email", "phone"}
_PERSONAL = {*_NAMES, "firstname", "address", "postcode"}
_PROSE = {"note", "notes", "comment", "comments", "remarks"}
_CODE = re.compile(rf"^({DATE})$|@|\d{{6}}")


class Crowd(NamedTuple):
    """The rows that a summary may describe, and the fewest people that any part of it may."""

    rows: np.ndarray
    people: list[np.ndarray]  # each row's person, by each column that may tell
    min_count: int

    def sizes(self, codes: np.ndarray, values: int) -> np.ndarray:
        """How many people have each code, or failing that how many rows. -1 is no code."""
        codes = codes.take(self.rows) + 1
        counts = np.bincount(codes, minlength=values + 1)
        for people in self.people:
            pairs = np.unique(people.take(self.rows) * (values + 1) + codes)
            counts = np.minimum(counts, np.bincount(pairs % (values + 1), minlength=values + 1))
        return counts[1:]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|#", name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))) or [""]


def named_as_person(name: str) -> bool:
    """Beyond doubt: `patient_id`, `Subject No`, `MRN`."""
    *before, last = _words(name)
    numbered = last in (*_KEYS, "no", "nr", "number", "#") and bool(before) and before[-1] in _PEOPLE
    return numbered or last in _RECORDS or last.removesuffix("id") in _PEOPLE - {last}


def may_name_people(name: str) -> bool:
    return _words(name)[-1] in _KEYS | _PEOPLE | _NAMES


def named_as_identifier(column: Column) -> bool:
    last = _words(column.name)[-1]
    if last in _KEYS or named_as_person(column.name):
        return True
    return last in _PEOPLE | _PERSONAL | _PROSE and column.kind == "text"


def mentions_identifier(text: str) -> bool:
    return any(
        word.removesuffix("id") in _PEOPLE or word in _KEYS | _PERSONAL | _PROSE for word in _words(text)
    )


def moments(values: np.ndarray, crowd: Crowd) -> Moments | None:
    """None for too few values: the mean and variance of two give both away."""
    rows, values = crowd.rows, values.take(crowd.rows)
    if (gaps := np.isnan(values)).any():
        rows, values = rows[~gaps], values[~gaps]
    people = (int(np.count_nonzero(np.bincount(each.take(rows)))) for each in crowd.people)
    if min([len(values), *people]) < crowd.min_count:
        return None
    mean = float(values.mean())
    values -= mean
    return Moments(count=len(values), mean=mean, variance=float(np.square(values, out=values).mean()))


def categories(column: Column, crowd: Crowd, vouched: bool) -> tuple[str, ...]:
    """The values that enough people share, or none if the column looks like identifiers or free text.

    A column that the settings vouch for may have more values, and odder ones, but no rarer ones.
    """
    if column.boundless:
        return ()
    counts = _counts(column, crowd)
    total = int((column.coded.codes.take(crowd.rows) >= 0).sum())
    # Identifiers repeat too, where a person has several rows; but there are many of them.
    if len(counts) > (MOST_CATEGORIES if vouched else min(100, max(FEW_VALUES, total // 20))):
        return ()
    if not vouched and 2 * sum(map(_is_code_or_prose, counts)) > len(counts):
        return ()
    shared = [value for value, count in counts.items() if count >= crowd.min_count and len(value) <= 200]
    return tuple(sorted((v for v in shared if vouched or not _is_code_or_prose(v)), key=in_order))


def classes(column: Column, crowd: Crowd) -> tuple[str, ...]:
    """The label's values. Rare ones are needed too, so they leave if the label plainly holds classes."""
    counts = _counts(column, crowd)
    common = {value for value, count in counts.items() if count >= crowd.min_count}
    plain = 2 * sum(map(counts.__getitem__, common)) > sum(counts.values())
    named = [value for value in counts if value in common or (plain and not _is_code_or_prose(value))]
    return tuple(sorted((value for value in named if len(value) <= 200), key=in_order))


def rare(column: Column, crowd: Crowd) -> list[str]:
    return [value for value, count in _counts(column, crowd).items() if count < crowd.min_count]


def _counts(column: Column, crowd: Crowd) -> dict[str, int]:
    coded = column.coded
    counts = crowd.sizes(coded.codes, len(coded.keys)).tolist()
    return {value: count for value, count in zip(coded.spellings, counts, strict=True) if count}


def _is_code_or_prose(value: str) -> bool:
    return len(value) > 60 or value.count(" ") > 5 or _CODE.search(value.lower()) is not None
