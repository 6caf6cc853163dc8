"""Reads columns from CSV, TSV and JSON Lines, as spreadsheets save them and people type them."""

import csv
import io
import json
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torchx_ops.errors import InputError

Rows = list[tuple[int, list[str]]]  # each row's first line, and its named cells

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_MAX_HEADER_LINES = 1000


def _key(name: str) -> str:
    return name.removeprefix("\ufeff").strip().casefold()


def _positions(where: str, header: Sequence[str], names: Sequence[str]) -> list[int] | None:
    keys = [_key(cell) for cell in header]
    if not all(_key(name) in keys for name in names):
        return None
    for name in names:
        if keys.count(_key(name)) > 1:
            raise InputError(f"{where}: two columns are named {name!r}")
    return [keys.index(_key(name)) for name in names]


def _wanted(names: Sequence[str]) -> str:
    return f"{'columns' if names[1:] else 'a column'} named {' and '.join(map(repr, names))}"


def delimited_rows(source: object, text: str, names: Sequence[str]) -> Rows:
    """The rows that are not blank. The header may be in any letter case, and below a title."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter, header, columns = _find_header(source, lines, names)
    width = len(header)
    parsed = _parse_either_way(source, lines, start, delimiter, width)
    # Empty cells past the header are padding only if most rows have them.
    widest = max(width, statistics.mode(len(cells) for _, cells in parsed or [(0, header)]))
    keys = [_key(cell) for cell in header]
    rows = []
    for line, cells in parsed:
        if width == 1 and len(cells) > 1:
            cells = [delimiter.join(cells)]  # with one column, nobody quotes commas
        # A lone "" is how a one-column file holds an empty cell.
        if not "".join(cells).strip() and not (cells == [""] and width == 1):
            continue
        if width > 1 and _key(cells[0]) == keys[0] and [_key(cell) for cell in cells] == keys:
            continue  # where two files were joined
        if not max(columns) < len(cells) <= widest or "".join(cells[width:]).strip():
            advice = f"; a text that holds {delimiter!r} needs double quotes around it" * (
                len(cells) > width
            )
            raise InputError(
                f"{source}, line {line}: {len(cells)} cells, but the header has {width}{advice}"
            )
        rows.append((line, [cells[column] for column in columns]))
    return rows


def _find_header(
    source: object, lines: list[str], names: Sequence[str]
) -> tuple[int, str, list[str], list[int]]:
    """The number of lines up to the header's end, the delimiter, its cells and the named ones."""
    for index in range(min(len(lines), 1 + _MAX_TITLE_LINES)):
        for delimiter in _DELIMITERS:
            header, count = _first_row(lines[index : index + _MAX_HEADER_LINES], delimiter)
            if columns := _positions(f"{source}, line {index + 1}", header, names):
                return index + count, delimiter, header, columns
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise InputError(f"{source}: the file is empty")
    flags = (
        "--text-column and --label-column name others"
        if names[1:]
        else "--text-column names another"
    )
    raise InputError(
        f"{source}: no header row with {_wanted(names)} ({flags}); it starts with {first[:80]!r}"
    )


def _first_row(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Its cells, and how many lines it takes: more than one only if its quotes pair up."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True)), 1


def _parse_either_way(
    source: object, lines: list[str], start: int, delimiter: str, width: int
) -> Rows:
    """Programs often write TSV with no quoting, where a text may start with a quotation mark."""
    parse = partial(_parse, source, lines, start, delimiter, width)
    if delimiter != "\t":
        return list(parse(csv.QUOTE_MINIMAL))
    unquoted = list(parse(csv.QUOTE_NONE))
    try:
        quoted = list(parse(csv.QUOTE_MINIMAL))
    except InputError:
        return unquoted
    swallowed = len(quoted) < len(unquoted) and all(
        len(cells) in (0, width) for _, cells in unquoted
    )
    return unquoted if swallowed else quoted


def _parse(
    source: object, lines: list[str], start: int, delimiter: str, columns: int, quoting: Any
) -> Iterator[tuple[int, list[str]]]:
    """Each row from `start` on, with the number of its first line."""
    reader = csv.reader(
        lines[start:],
        delimiter=delimiter,
        skipinitialspace=columns > 1,
        quoting=quoting,
        strict=True,
    )
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + 1 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: a cell's double quotes do not pair up ({error}); "
            'put quotes around the whole cell, and write "" for one inside it'
        ) from None


def json_rows(source: object, text: str, names: Sequence[str]) -> Rows:
    """One object on each line that is not blank. A number or a bool becomes its text."""
    rows = []
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        where = f"{source}, line {line}"
        try:
            record = json.loads(content, parse_int=str, parse_float=str, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{where}: not a JSON object on one line ({getattr(error, 'msg', 'too deep')})"
            ) from None
        if not isinstance(record, dict):
            raise InputError(f"{where}: not a JSON object; JSON Lines has one on each line")
        if not (columns := _positions(where, list(record), names)):
            raise InputError(
                f"{where}: needs {_wanted(names)}, and has {', '.join(record)[:80] or 'none'}"
            )
        values = list(record.values())
        rows.append(
            (
                line,
                [_as_cell(where, name, values[i]) for name, i in zip(names, columns, strict=True)],
            )
        )
    return rows


def _as_cell(where: str, name: str, value: object) -> str:
    if isinstance(value, list | dict):
        raise InputError(
            f"{where}: {name!r} must be one string or number, got a {type(value).__name__}"
        )
    return value if isinstance(value, str) else json.dumps(value) if isinstance(value, bool) else ""
