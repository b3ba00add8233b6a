"""The person behind each row of a table, and the keys that decide which rows are held out."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from fedopt.core import seeds
from fedopt.core.errors import InputError
from fedopt.data.keys import content_keys
from fedopt.data.sources.table import disclosure
from fedopt.data.sources.table.column import Column
from fedopt.data.sources.table.normalize import name_key
from fedopt.data.sources.table.people import likely_person
from fedopt.data.sources.table.settings import TableSettings
from fedopt.data.sources.table.sheet import Sheet


def person_column(sheet: Sheet, features: Collection[str]) -> str | None:
    """A column named like `patient_id`, or else an identifier that repeats and has the fewest values."""
    settings = sheet.request.settings
    taken = {name_key(name) for role, name in settings.roles.items() if role != "group"} | sheet.repeated
    names = {key: name for key, name in sorted(sheet.names.items()) if key not in taken}
    if certain := [name for name in names.values() if disclosure.named_as_person(name)]:
        return min(certain, key=lambda name: "patient" not in name.lower())
    if settings.site_column and settings.features:  # as under privacy, where no site may affect another
        return None
    by_values = settings.find_people == "by-values"
    likely = {
        name: sheet.column(name).distinct
        for key, name in names.items()
        if (key not in features and disclosure.may_name_people(name))
        or (by_values and disclosure.may_abbreviate_person(name))
    }
    plain = ("id", "patient", "participant")
    many = [
        name for name in likely if likely[name] > (2 if name_key(name) in plain else disclosure.FEW_VALUES)
    ]
    named = min(many, key=likely.__getitem__, default=None)
    if not by_values or (named is not None and likely[named] < len(sheet)):
        return named
    return likely_person(sheet, [key for key in names if names[key] != named], features) or named


def person_numbers(column: Column) -> np.ndarray | None:
    """A number for each row's person, if anyone has several rows. A blank counts as a new person."""
    alone = np.arange(len(column.hashes), dtype=np.uint64) + np.uint64(1 << 32)
    people, numbers = np.unique(np.where(column.hashes, column.hashes, alone), return_inverse=True)
    return numbers if len(people) < len(numbers) else None


def row_keys(sheet: Sheet, person: str | None, features: Iterable[str], owners: np.ndarray) -> np.ndarray:
    """A hash of each row's person, or else of its features: correcting a label must not move a row."""
    people = np.zeros(len(sheet), np.uint64) if person is None else sheet.column(person).hashes
    if people.all():
        return people
    hashes = np.zeros_like(people)
    columns = [sheet.column(name) for name in sorted(features, key=name_key)]
    for cell_hashes in sheet.map(partial(_cell_hashes, sheet.request.settings), columns):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes += cell_hashes
    return np.where(people, people, content_keys(hashes, owners))


def _cell_hashes(settings: TableSettings, column: Column) -> np.ndarray:
    declared = settings.declarations.get(name_key(column.name), "auto")
    if not isinstance(declared, tuple) and (not isinstance(declared, str) or column.kind != "text"):
        with suppress(InputError), np.errstate(over="ignore"):  # codes such as `12a` are not numbers
            # As float32, since programs write the last digits differently.
            values = column.numbers.astype(np.float32) + np.float32(0)
            return np.where(np.isnan(values), np.uint32(1), values.view(np.uint32))
    return column.hashes


def draw_by_position(settings: TableSettings, rows: int, seed: int, strata: np.ndarray | None) -> np.ndarray:
    """The indices of a site's test rows. One always stays to train on."""
    rounded = math.floor if settings.split_seed is None else math.ceil  # scikit-learn rounds up
    count = min(rounded(round(rows * settings.held_fraction, 9)), max(rows - 1, 0))
    if settings.split_seed is None or not count:
        return seeds.generator(seed, "test rows", rows).choice(rows, count, replace=False)

    from sklearn.model_selection import train_test_split

    if strata is not None:
        sizes = np.unique(strata, return_counts=True)[1]
        if sizes.min() <= 2 or len(sizes) > min(count, rows - count):
            strata = None
    split = train_test_split(
        np.arange(rows), test_size=count, random_state=settings.split_seed, stratify=strata
    )
    return np.asarray(split[1])
