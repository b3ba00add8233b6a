"""Numbers as people write them, read a column at a time."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = rf"(\d+[-/.]\d\d?[-/.]\d+|(\d\d?[ -])?{_MONTH}[ -](\d\d?,? )?\d\d+)([ t,].*)?"
_OTHER = {".": ",", ",": "."}
_THOUSANDS = "[ '\u2019\u00a0\u202f]"  # between thousands
# With a unit, a currency or a bound: meant as a number, though not readable as one.
_DECORATED = r"^[<>≤≥~=(]*\s*[-+]?\p{Sc}?\s*[-+]?[.,]?\d[\d.,' ]*\s*(%|\p{Sc}|[a-zµ°][a-z/²]{0,7}|[-+)])?$"


def cast(cells: pa.Array, mark: str | None) -> pa.Array:
    """Bare numbers as float64. Raises ArrowInvalid for any other text, or for any mark if `mark` is None."""
    if mark != ".":
        # Arrow reads only points. Swapping bytes is several times as quick as its `replace_substring`.
        swap = bytes.maketrans(b".,", b",." if mark else b",,")
        cells = pa.chunked_array([_translated(chunk, swap) for chunk in _chunks(cells)], pa.string())
    cells[:1000].cast(pa.float64())  # a cast that fails is slow, so fail on a few cells if at all
    return cells.cast(pa.float64())


def _translated(cells: pa.Array, table: bytes) -> pa.Array:
    validity, offsets, text = cells.buffers()
    buffers = [validity, offsets, pa.py_buffer(bytes(text or b"").translate(table))]
    return pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)


def _chunks(cells: pa.Array) -> list[pa.Array]:
    return getattr(cells, "chunks", [cells])


def cleaned(cells: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim(cells, ' \t\n"\u00a0\u202f\u200b\ufeff')
    return pc.replace_substring(pc.utf8_lower(trimmed), "\N{MINUS SIGN}", "-")


def readable(cells: pa.Array, mark: str) -> pa.Array:
    """Which cleaned cells are numbers, if `mark` is the decimal mark."""
    whole = rf"\d+|[1-9]\d{{0,2}}(([{_OTHER[mark]}]|{_THOUSANDS})\d{{3}})+"
    return pc.match_substring_regex(cells, rf"^[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?$")


def parse(cells: pa.Array, mark: str) -> pa.Array:
    """Cells that are all readable or null, as float64."""
    bare = pc.replace_substring_regex(cells, f"[{_OTHER[mark]}]|{_THOUSANDS}", "")
    return pc.replace_substring(bare, mark, ".").cast(pa.float64())


def joined(parts: Iterable[pa.Array]) -> pa.Array:
    """Short runs of text cells as one array."""
    return pa.concat_arrays(
        [pa.array([], pa.string()), *(chunk for part in parts for chunk in _chunks(part))]
    )


def decimal_marks(cells: pa.Array) -> set[str]:
    """The marks that some cell must be using: `1,5` proves the comma, while `1,500` proves nothing."""
    cells = cleaned(cells)
    fits = {mark: readable(cells, mark) for mark in _OTHER}
    return {mark for mark, other in _OTHER.items() if pc.any(pc.and_not(fits[mark], fits[other])).as_py()}


def look_numeric(cells: pa.Array) -> pa.Array:
    """Which cleaned cells were meant as numbers. Dates and ordinals were not."""
    excused = pc.match_substring_regex(cells, rf"^({DATE}|\d+(st|nd|rd|th))$")
    decorated = pc.and_not(pc.match_substring_regex(cells, _DECORATED), excused)
    return pc.or_(decorated, pc.or_(readable(cells, "."), readable(cells, ",")))
