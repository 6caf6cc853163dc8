import codecs
from pathlib import Path

from torchx_ops.errors import InputError


def decode(name: object, content: bytes, encoding: str = "utf-8") -> str:
    """Without a byte-order mark, and with every line ending as a line feed."""
    advice = "save it as UTF-8, or name its encoding with --encoding"
    try:
        text = content.decode(encoding)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{name}, line {line}: not {codecs.lookup(encoding).name.upper()} text; {advice}"
        ) from None
    if "\0" in text:  # as when UTF-16 is read as another encoding
        raise InputError(
            f"{name}: holds NUL characters, so it is not {encoding.upper()} text; {advice}"
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, encoding: str = "utf-8") -> str:
    return decode(path, path.read_bytes(), encoding)
