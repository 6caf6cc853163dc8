"""Turns a column of cells into classes, sets of classes, or numbers."""

import math
import re
import unicodedata

from torchx_ops.data.cells import Cell, as_text, as_written
from torchx_ops.data.text_file import without_surrogates
from torchx_ops.errors import InputError

type Column = list[tuple[str, Cell]]  # each with its place in words

# One that cannot mark thousands.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)[\d.' ]*,\d+([eE][-+]?\d+)?")
_PRINTED_LIST = re.compile(r"""\[\s*(['"].*['"]|[\d,\s]*)\s*\]""", re.DOTALL)
# Minus signs, narrow spaces, and what a Chinese or Japanese keyboard types. Python reads any digit.
_TO_ASCII = str.maketrans("\u2212\uff0d\uff0e\uff0c\uff05\u00a0\u202f\u2019", "--.,%  '")
_FLAGS = {"0", "1", "0.0", "1.0", "true", "false"}


def clean(label: str) -> str:
    return without_surrogates(unicodedata.normalize("NFC", label.strip()))


def classes(name: str, column: Column) -> list[str]:
    return [_filled(where, name, cell) for where, cell in column]


def class_sets(name: str, column: Column, separator: str | None) -> list[tuple[str, ...]]:
    lists = [_several(where, name, cell, separator) for where, cell in column]
    # Read as names, these would all become the classes 0 and 1.
    if len({*map(len, lists)}) == 1 and lists[0][1:] and all({*x} <= _FLAGS for x in lists):
        raise InputError(
            f"{column[0][0]}: {name!r} holds a 0 or 1 for each class; "
            "list the names of the classes that apply instead"
        )
    return [tuple(sorted({*labels} - {""})) for labels in lists]


def numbers(name: str, column: Column) -> list[float]:
    """1,234 may have decimals or thousands, so it is read only if another label shows which."""
    texts = [_filled(where, name, cell).translate(_TO_ASCII) for where, cell in column]
    with_comma = next(filter(_DECIMAL_COMMA.fullmatch, texts), None)
    point, other = ",." if with_comma else ".,"
    groups = " '" + other * any("." in text and "," in text for text in texts)
    number = re.compile(
        rf"[-+]?(?=[{point}]?\d)(\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{point}]\d*)?([eE][-+]?\d+)?"
    )
    plain = str.maketrans(point, ".", groups)
    values = []
    for (where, cell), text in zip(column, texts, strict=True):
        if not (number.fullmatch(text) and math.isfinite(value := float(text.translate(plain)))):
            raise InputError(
                f"{where}: the label {as_written(cell)[:80]!r} {_fault(text, with_comma)}"
            )
        values.append(value)
    return values


def _fault(text: str, with_comma: str | None) -> str:
    if "%" in text:
        return "has a percent sign; write 12.5% as 12.5 or as 0.125, in every row alike"
    if with_comma and re.fullmatch(r"[-+]?[\d,]*\.\d+", text):
        return f"has a point, but {with_comma!r} has a decimal comma; write numbers as 1234.5"
    if re.fullmatch(r"[-+]?\d[\d.]*,[\d.,]*\d", text):
        return "has a comma that may mark decimals or thousands; write numbers as 1234.5"
    return "is not a finite number such as 1234.5, which --regression needs"


def _filled(where: str, name: str, cell: Cell) -> str:
    if cell is None or not (label := clean(as_text(where, name, cell))):
        raise InputError(f"{where}: the label is empty")
    return label


def _several(where: str, name: str, cell: Cell, separator: str | None) -> list[str]:
    if isinstance(cell, list):
        return [clean(as_text(f"{where}, in the list", name, each)) for each in cell]
    if cell is None:
        raise InputError(f'{where}: the label is missing (null); write [] or "" for no class')
    text = as_text(where, name, cell)
    if _PRINTED_LIST.fullmatch(text.strip()):
        raise InputError(
            f"{where}: the label {text[:80]!r} is a list written as text; "
            "remove its brackets and quotes, or save the file as JSON Lines"
        )
    return [*map(clean, text.split(separator) if separator else [text])]
