"""CSV in which users' text stays text when a spreadsheet opens it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = r"\s*[=+@-]|[\t\r]"
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"


def to_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    import pandas as pd

    columns = [
        column if pd.api.types.is_numeric_dtype(column) else _defused(column) for _, column in frame.items()
    ]
    safe = pd.DataFrame(dict(enumerate(columns)))
    return safe.to_csv(index=False, header=list(_defused(pd.Series(frame.columns))), lineterminator="\n")


def _defused(values: pd.Series[Any]) -> pd.Series[Any]:
    import pandas as pd

    codes, distinct = values.astype("string").fillna("").factorize()
    texts = pd.Series(distinct)
    risky = texts.str.match(f"(?:{_FORMULA})") & ~texts.str.fullmatch(_NUMBER)
    # A bare carriage return would be written unquoted, and start a row of its own.
    safe = texts.mask(risky, "'" + texts).str.replace(r"\r\n?", "\n", regex=True)
    return safe.take(codes).set_axis(values.index)
