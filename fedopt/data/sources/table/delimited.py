"""CSV and its relatives."""

from __future__ import annotations

import csv
import io
import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from fedopt.data.sources.table.header import SEARCHED_ROWS, widest_row
from fedopt.data.sources.table.sheet import Request, Sheet
from fedopt.data.sources.table.words import GAP_SPELLINGS

DELIMITERS = "\t;|,"  # the comma is last because it may also stand inside a number
LONGEST_ROW = 4 << 20
PROBED_LINES = 1_000

Bytes = bytes | mmap.mmap


@dataclass(frozen=True)
class _Form:
    delimiter: str
    names: list[str]
    lines_above: int  # the first row of data


def read_delimited(path: Path, request: Request) -> Sheet:
    encoding = request.settings.encoding
    try:
        data = _mapped(path) if encoding == "utf-8" else path.read_bytes().decode(encoding).encode()
        if data.find(b"\0") >= 0:
            raise UnicodeError
        return _read(data, request)
    except UnicodeError:
        raise request.refusal(
            f"it is not {encoding} text. Save it as CSV UTF-8, or set data.encoding (cp1252, utf-16, ...)"
        ) from None


def _mapped(path: Path) -> Bytes:
    if path.stat().st_size <= LONGEST_ROW:
        return path.read_bytes()
    with path.open("rb") as file:  # a copy would take a quarter as long as the parsing
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read(data: Bytes, request: Request) -> Sheet:
    large = len(data) > LONGEST_ROW
    head = list(islice(io.StringIO(data[:LONGEST_ROW].decode(errors="ignore"), newline=""), PROBED_LINES))
    form = _find_form([line.removeprefix("\ufeff") for line in head], request)
    request.check_size(0, len(form.names))
    above = "".join(head[: form.lines_above]).encode()
    if data[: len(above)] != above:
        raise UnicodeError
    body, quoted = memoryview(data)[len(above) :], data.find(b'"', len(above)) >= 0

    columns = probe = None
    if (
        large
        and request.labelled
        and (first := _parse("".join(head[form.lines_above : -1]).encode(), form, quoted))
    ):
        # Columns that start with plain numbers most likely go on so, and need never be held as text.
        probe = Sheet(request, form.names, first, form.delimiter)
        if probe.usual_mark is not None:
            columns = _parse(body, form, quoted, probe.plain_numbers(), probe.usual_mark)
    columns = columns or _parse(body, form, quoted)
    # Arrow wants even rows, and lets an unclosed quote swallow the lines below it.
    if columns is None or (quoted and any(map(_spans_lines, columns))):
        evened = io.StringIO()
        csv.writer(evened, delimiter=form.delimiter).writerows(
            row for _, row in _records(body, form, request)
        )
        columns = _parse(evened.getvalue().encode(), form, quoted)
    if columns is None:
        raise request.refusal(f"a row is longer than {LONGEST_ROW >> 20} MiB")

    def place(row: int) -> str:
        return f"line {next(islice(_records(body, form, request), row, None), ['?'])[0]}"

    sheet = Sheet(request, form.names, columns, form.delimiter)
    if probe is not None:
        sheet.decimal_marks = probe.decimal_marks
    return sheet.without_blank_rows(place)


def _find_form(lines: list[str], request: Request) -> _Form:
    """By the delimiter that gives the widest header."""
    found, seen = [], []
    for delimiter in request.settings.delimiter or DELIMITERS:
        reader, rows, ends = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], [0]
        try:
            for row in islice(reader, SEARCHED_ROWS):
                rows.append(row)
                ends.append(reader.line_num)
        except csv.Error:
            pass  # an enormous cell: the wrong delimiter, or a fault that the full reading names
        if header := request.find_header(rows):
            found.append(_Form(delimiter, header.names, ends[header.start]))
        seen.append(rows)
    if not found:
        raise request.no_header(max(map(widest_row, seen), key=len))
    return max(found, key=lambda form: len(form.names))


def _spans_lines(cells: pa.ChunkedArray) -> bool:
    texts = (bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks if pa.types.is_string(chunk.type))
    return any(b"\n" in text or b"\r" in text for text in texts)


def _parse(
    body: bytes | memoryview, form: _Form, quoted: bool, numbers: Collection[str] = (), mark: str = "."
) -> list[pa.Array] | None:
    """As text but for the columns `numbers`, since a guess at types would lose `007` and `None`.

    None if the rows are uneven, or a cell is not what it should be.
    """
    types = {str(n): pa.float64() if name in numbers else pa.string() for n, name in enumerate(form.names)}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body if len(body) else b"\n"),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=LONGEST_ROW),
            pyarrow.csv.ParseOptions(delimiter=form.delimiter, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=GAP_SPELLINGS if numbers else [""],
                strings_can_be_null=not numbers,
                decimal_point=mark,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _records(body: memoryview, form: _Form, request: Request) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with its line. Slow, so only for untidy files and for messages."""
    lines = io.TextIOWrapper(io.BytesIO(body), "utf-8-sig")
    reader = csv.reader(lines, delimiter=form.delimiter, skipinitialspace=True, strict=True)
    line, width = form.lines_above + 1, len(form.names)
    named = max(place for place, name in enumerate(form.names, 1) if name)
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != width:
                    if len(row) < named or "".join(row[width:]).strip():
                        raise request.refusal(
                            f"line {line} has {len(row)} cells, where the table has {named} columns. Delete "
                            f"it if it is a note; put quotes round a value with {form.delimiter!r} in it"
                        )
                    row = [*row, *[""] * width][:width]
                yield line, row
            line = form.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise request.refusal(f"line {line} has a stray or unclosed quote ({error})") from None
