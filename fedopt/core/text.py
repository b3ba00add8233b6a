"""Text from a user's file or another party, on its way into a log or a figure."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, longest: int = 500) -> str:
    """One line of limited length, without control characters."""
    line = "".join(letter if letter.isprintable() else " " for letter in text[:longest])
    return line if len(text) <= longest else line[:-1] + "…"


def without_controls(text: str) -> str:
    """Whole lines, without what would steer a terminal."""
    return _CONTROLS.sub(" ", text)
