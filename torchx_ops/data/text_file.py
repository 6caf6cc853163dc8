"""Opens a user's file, gzipped or not, and turns its bytes into text."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torchx_ops.errors import InputError

# A pipe gives its bytes once, so the copy of one that was peeked at waits here for its reader.
_peeked: dict[Path, IO[bytes]] = {}


class Source:
    """A file that can be read many times, though by one reader at a time."""

    def __init__(self, path: Path, encoding: str, file: IO[bytes]) -> None:
        self.path, self.encoding, self._file = path, encoding, file
        self.suffix = suffix_of(path)

    def lines(self) -> Iterator[str]:
        """From the first, each with its line feed."""
        with self._rewound() as stream:
            yield from _lines(self.path, stream, self.encoding)

    def first_line(self) -> tuple[int, str]:
        """The number and text of the first that is not blank."""
        for number, line in enumerate(self.lines(), 1):
            if line.strip():
                return number, line.removesuffix("\n")
        raise InputError(f"{self.path}: the file is empty")

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """For formats that jump about the file, which is slow inside gzip."""
        with (
            self._rewound() as stream,
            _unzipped(self.path, stream) as content,
            stream if content is stream else _copy_of(content) as file,
        ):
            yield file

    def _rewound(self) -> IO[bytes]:
        stream = open(self._file.fileno(), "rb", closefd=False)  # noqa: SIM115
        stream.seek(0)
        return stream


@contextmanager
def opened(path: Path, encoding: str = "utf-8", peek: bool = False) -> Iterator[Source]:
    """With `peek`, what a pipe held is still there when it is next opened."""
    if path.is_file():
        with path.open("rb") as file:
            if not peek:
                _check_gzip(path, file)
            yield Source(path, encoding, file)
        return
    if path not in _peeked:
        with path.open("rb") as pipe:
            _peeked[path] = _copy_of(pipe)
    copy = _peeked.pop(path)
    try:
        yield Source(path, encoding, copy)
        if peek:
            _peeked[path] = copy
    finally:
        if _peeked.get(path) is not copy:
            copy.close()


def suffix_of(path: Path) -> str:
    """The one that names the format: .csv for a.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def decode(name: object, content: bytes, encoding: str = "utf-8") -> str:
    """Without a byte-order mark, and with every line ending as a line feed."""
    _check_gzip(name, io.BytesIO(content))
    return "".join(_lines(name, io.BytesIO(content), encoding))


def read_text(path: Path, encoding: str = "utf-8") -> str:
    return decode(path, path.read_bytes(), encoding)


def _copy_of(stream: IO[bytes]) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy


def _check_gzip(name: object, stream: IO[bytes]) -> None:
    """Its checksum comes last, and before that damage would pass for a fault of some row."""
    with _unzipped(name, stream) as content:
        while content is not stream and content.read(1 << 20):
            pass


@contextmanager
def _unzipped(name: object, stream: IO[bytes]) -> Iterator[Any]:
    try:
        yield gzip.GzipFile(fileobj=stream) if str(name).lower().endswith(".gz") else stream
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        advice = "; if it is not gzipped, take .gz off its name" * ("Not a gzip" in str(error))
        raise InputError(f"{name}: not a whole, undamaged gzip file ({error}){advice}") from None


def _lines(name: object, stream: IO[bytes], encoding: str) -> Iterator[str]:
    advice = "save it as UTF-8, or name its encoding with --encoding"
    number = 0
    try:
        with _unzipped(name, stream) as content, io.TextIOWrapper(content, encoding) as text:
            for number, line in enumerate(text, 1):
                if "\0" in line:  # as when UTF-16 is read as another encoding
                    raise InputError(
                        f"{name}, line {number}: holds NUL characters, so it is not "
                        f"{encoding.upper()} text; {advice}"
                    )
                yield line if number > 1 else line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start) + 1  # it decodes a block ahead
        raise InputError(
            f"{name}, line {number}: not {codecs.lookup(encoding).name.upper()} text; {advice}"
        ) from None


def without_surrogates(text: str) -> str:
    """JSON and file names can hold lone ones, which neither UTF-8 nor tokenizers take."""
    return text.encode(errors="replace").decode()
