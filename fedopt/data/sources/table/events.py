"""The column that says whether a time ended in the event, or was censored."""

import re

import numpy as np

from fedopt.data.sources.table.normalize import name_key, value_key
from fedopt.data.sources.table.sheet import Sheet

YES_OR_NO = dict.fromkeys(("1", "yes", "y", "true", "t"), 1) | dict.fromkeys(
    ("0", "no", "n", "false", "f"), 0
)
OUTCOMES = dict.fromkeys(("event", "dead", "died", "death", "deceased"), 1) | dict.fromkeys(
    ("censored", "censor", "no event", "alive", "living"), 0
)
# In a column of such a name, 1 is the event in some data sets and its absence in others.
_INVERTIBLE = re.compile(r"\b(cens\w*|cnsr|alive|living|survived|\w+ free)\b")


def read_events(sheet: Sheet, name: str) -> np.ndarray:
    """1 for the event, 0 for a censored time and NaN for a gap."""
    column, listed = sheet.column(name), sheet.request.settings.event_values
    if listed:
        events, censored = column.lookup(dict.fromkeys(map(value_key, listed), 1))
        return np.where(censored, 0, np.where(events < 0, np.nan, 1))
    invertible = _INVERTIBLE.search(name_key(name)) is not None
    events, unknown = column.lookup(OUTCOMES if invertible else OUTCOMES | YES_OR_NO)
    if unknown.any():
        raise column.error(
            int(unknown.argmax()),
            "may mean the event or a censored time",
            "List the values that mean the event, as in data.event_values: [2]. All others are then censored",
        )
    return np.where(events < 0, np.nan, events)
