"""CSV and its relatives."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from fedopt.data.table.header import SEARCHED_ROWS, Header, widest_row
from fedopt.data.table.sheet import Request, Sheet

DELIMITERS = "\t;|,"  # the comma is last because it may also stand inside a number
LONGEST_ROW = 4 << 20


def read_delimited(path: Path, request: Request) -> Sheet:
    encoding = request.settings.encoding
    try:
        data = path.read_text(encoding).removeprefix("\ufeff").encode()
    except UnicodeError:
        data = b"\0"
    if b"\0" in data:
        raise request.refusal(
            f"it is not {encoding} text. Save it as CSV UTF-8, or set data.encoding (cp1252, utf-16, ...)"
        )
    delimiter, header, lines_above = _find_start(data, request)
    body = io.BytesIO(data)
    offset = sum(map(len, islice(body, lines_above)))
    width = len(header.names)
    request.check_size(0, width)

    def records() -> Iterator[tuple[int, list[str]]]:
        return _records(data[offset:], lines_above, delimiter, header.names, request)

    quoted = data.find(b'"', offset) >= 0
    columns = _parse(memoryview(data)[offset:], delimiter, width, quoted)
    # Arrow wants even rows, and lets an unclosed quote swallow the lines below it.
    if columns is None or (quoted and data.rstrip().count(b"\n", offset) >= len(columns[0])):
        evened = io.StringIO()
        csv.writer(evened, delimiter=delimiter).writerows(row for _, row in records())
        columns = _parse(evened.getvalue().encode(), delimiter, width, quoted)
    if columns is None:
        raise request.refusal(f"a row is longer than {LONGEST_ROW >> 20} MiB")
    sheet = Sheet(request, header.names, columns, delimiter)
    return sheet.without_blank_rows(lambda row: f"line {next(islice(records(), row, None), ['?'])[0]}")


def _find_start(data: bytes, request: Request) -> tuple[str, Header, int]:
    """The delimiter that gives the widest header, that header, and how many lines lie above the data."""
    lines = [
        line.decode()
        for line in islice(io.BytesIO(data[:LONGEST_ROW]), 4 * SEARCHED_ROWS)
        if _whole(line, data)
    ]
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
            found.append((delimiter, header, ends[header.start]))
        seen.append(widest_row(rows))
    if not found:
        raise request.no_header(max(seen, key=len))
    return max(found, key=lambda choice: len(choice[1].names))


def _whole(line: bytes, data: bytes) -> bool:
    return line.endswith(b"\n") or len(data) <= LONGEST_ROW


def _parse(body: bytes | memoryview, delimiter: str, width: int, quoted: bool) -> list[pa.Array] | None:
    """Every cell as text, since a guess at types would lose `007` and `None`. None if rows are uneven."""
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body if len(body) else b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, block_size=LONGEST_ROW),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _records(
    body: bytes, lines_above: int, delimiter: str, names: list[str], request: Request
) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with its line. Slow, so only for untidy files and for messages."""
    lines = io.TextIOWrapper(io.BytesIO(body), "utf-8")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, width = lines_above + 1, len(names)
    named = max(place for place, name in enumerate(names, 1) if name)
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != width:
                    if len(row) < named or "".join(row[width:]).strip():
                        raise request.refusal(
                            f"line {line} has {len(row)} cells, where the table has {named} columns. "
                            f"Delete it if it is a note; put quotes round a value with {delimiter!r} in it"
                        )
                    row = [*row, *[""] * width][:width]
                yield line, row
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise request.refusal(f"line {line} has a stray or unclosed quote ({error})") from None
