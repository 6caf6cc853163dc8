"""Reads columns from CSV files, as spreadsheets save them and people type them."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from torchx_ops.errors import InputError

_DELIMITERS = ",;\t"
_MAX_TITLE_LINES = 20


def decode(name: object, content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 text; save it as UTF-8") from None


def read_columns(path: Path, names: Sequence[str]) -> list[list[str]]:
    """The named cells of each row that is not blank. The header may be in any letter case."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(decode(path, path.read_bytes()), newline="").readlines()
    start, delimiter, header = _find_header(path, lines, names)
    columns = [header.index(name) for name in names]
    rows = []
    for line, cells in _parse(path, lines, start + 1, delimiter, len(header)):
        if len(header) == 1 and len(cells) > 1:
            cells = [delimiter.join(cells)]  # with one column, nobody quotes commas
        # A lone "" is how a one-column file holds an empty cell.
        if not "".join(cells).strip() and not (cells == [""] and len(header) == 1):
            continue
        if len(cells) <= max(columns) or "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {len(header)}; "
                f"a text that holds {delimiter!r} needs double quotes around it"
            )
        rows.append([cells[column] for column in columns])
    return rows


def _find_header(path: Path, lines: list[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(islice(lines, _MAX_TITLE_LINES + 1)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if not all(name in header for name in names):
                continue
            for name in names:
                if header.count(name) > 1:
                    raise InputError(f"{path}, line {index + 1}: two columns are named {name!r}")
            return index, delimiter, header
    wanted = " and ".join(map(repr, names))
    found = f"it starts with {lines[0].strip()[:80]!r}" if lines else "it is empty"
    raise InputError(f"{path}: no header row with a column named {wanted}; {found}")


def _parse(
    path: Path, lines: list[str], start: int, delimiter: str, columns: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row from `start` on, with the number of its first line."""
    reader = csv.reader(
        lines[start:], delimiter=delimiter, skipinitialspace=columns > 1, strict=True
    )
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + 1 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell's double quotes do not pair up ({error}); "
            'put quotes around the whole cell, and write "" for one inside it'
        ) from None
