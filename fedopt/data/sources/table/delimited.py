"""Reads CSV and its relatives as text: with Arrow, or with the slower `csv` module if the file is untidy."""

from __future__ import annotations

import csv
import io
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedopt.data.sources.table.header import SEARCHED_ROWS, widest_row
from fedopt.data.sources.table.request import ReadRequest
from fedopt.data.sources.table.sheet import Sheet

DELIMITERS = "\t;|,"  # the comma is last because it may also stand inside a number
BLOCK_BYTES = 4 << 20  # that Arrow parses at a time. The header must lie in the first block.
BLOCK_CELLS = 1 << 16
HEAD_LINES = 1_000  # searched for the header

Bytes = bytes | mmap.mmap


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    names: list[str]
    lines_above: int  # how many lines come before the first row of data


def read_delimited(path: Path, request: ReadRequest) -> Sheet:
    encoding = request.settings.encoding
    try:
        data = _mapped(path) if encoding == "utf-8" else path.read_bytes().decode(encoding).encode()
        if data.find(b"\0") >= 0:
            raise UnicodeError
        return _read(data, request)
    except UnicodeError:
        raise request.error(
            f"it is not {encoding} text. Save it as CSV UTF-8, or set data.encoding (cp1252, utf-16, ...)"
        ) from None


def _mapped(path: Path) -> Bytes:
    if path.stat().st_size <= BLOCK_BYTES:
        return path.read_bytes()
    with path.open("rb") as file:  # a copy would take a quarter as long as the parsing
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read(data: Bytes, request: ReadRequest) -> Sheet:
    head = list(islice(io.StringIO(data[:BLOCK_BYTES].decode(errors="ignore"), newline=""), HEAD_LINES))
    dialect = _find_dialect([line.removeprefix("\ufeff") for line in head], request)
    request.check_size(0, len(dialect.names))
    above = "".join(head[: dialect.lines_above]).encode()
    if data[: len(above)] != above:
        raise UnicodeError
    body, quoted = memoryview(data)[len(above) :], data.find(b'"', len(above)) >= 0
    columns = _parse_with_arrow(body, dialect, quoted) or _as_columns(_rows(body, dialect, request), dialect)

    def locate(row: int) -> str:
        return f"line {next(islice(_rows(body, dialect, request), row, None), ['?'])[0]}"

    return Sheet(request, dialect.names, columns, dialect.delimiter).without_blank_rows(locate)


def _find_dialect(lines: list[str], request: ReadRequest) -> _Dialect:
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
            found.append(_Dialect(delimiter, header.names, ends[header.start]))
        seen.append(rows)
    if not found:
        raise request.no_header(max(map(widest_row, seen), key=len))
    return max(found, key=lambda dialect: len(dialect.names))


def _parse_with_arrow(body: memoryview, dialect: _Dialect, quoted: bool) -> list[pa.Array] | None:
    """Every column as text, since a guess at types would lose `007` and `None`.

    None for uneven rows, which Arrow refuses, and for cells that span lines: a quote may be unclosed.
    """
    types = {str(number): pa.string() for number in range(len(dialect.names))}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=list(types), block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        )
    except pa.ArrowInvalid:
        return None
    return None if quoted and any(map(_spans_lines, table.columns)) else list(table.columns)


def _spans_lines(cells: pa.ChunkedArray) -> bool:
    texts = (bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks)
    return any(b"\n" in text or b"\r" in text for text in texts)


def _as_columns(rows: Iterator[tuple[int, list[str]]], dialect: _Dialect) -> list[pa.Array]:
    """Converts a block at a time, since Python's strings take ten times the memory of Arrow's."""
    cells, blocks = (cell or None for _, row in rows for cell in row), []
    while block := list(islice(cells, BLOCK_CELLS)):
        blocks.append(pa.array(block, pa.string()))
    flat, width = pa.chunked_array(blocks, pa.string()).combine_chunks(), len(dialect.names)
    return [flat.take(np.arange(column, len(flat), width)) for column in range(width)]


def _rows(body: memoryview, dialect: _Dialect, request: ReadRequest) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with its line. Slow, so only for untidy files and for messages."""
    lines = io.TextIOWrapper(io.BytesIO(body), "utf-8-sig")
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    line, width = dialect.lines_above + 1, len(dialect.names)
    named = max(place for place, name in enumerate(dialect.names, 1) if name)
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != width:
                    if len(row) < named or "".join(row[width:]).strip():
                        raise request.error(
                            f"line {line} has {len(row)} cells, where the table has {named} columns. Delete "
                            f"it if it is a note; put quotes round a value with {dialect.delimiter!r} in it"
                        )
                    row = [*row, *[""] * width][:width]
                yield line, row
            line = dialect.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise request.error(f"line {line} has a stray or unclosed quote ({error})") from None
