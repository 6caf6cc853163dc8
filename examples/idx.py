"""MNIST's IDX files: two zero bytes, a type, a rank, big-endian sizes, and then the values."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from torchx_ops.errors import InputError

_UNSIGNED_BYTE = 8


def read_idx(path: Path, rank: int) -> Tensor:
    """The uint8 array in a file, which may be gzipped."""
    content = path.read_bytes()
    # Browsers unpack a download and keep its name, so the suffix proves nothing.
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path}: a cut or damaged gzip file ({error})") from None
    magic, header = bytes([0, 0, _UNSIGNED_BYTE, rank]), 4 + 4 * rank
    if not content.startswith(magic):
        raise InputError(
            f"{path}: an IDX file of bytes with rank {rank} starts with {magic.hex(' ')}, "
            f"got {content[:4].hex(' ') or 'an empty file'}"
        )
    if len(content) < header:
        raise InputError(f"{path}: the header needs {header} bytes, got {len(content)}")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    if len(content) - header != math.prod(shape):
        raise InputError(
            f"{path}: shape {shape} needs {math.prod(shape)} bytes after the header, "
            f"got {len(content) - header}"
        )
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)[header:].view(shape)


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """(count, height, width) images and (count,) labels. `split` is "train" or "t10k"."""
    images = read_idx(_find(folder, f"{split}-images", 3), 3)
    labels = read_idx(_find(folder, f"{split}-labels", 1), 1)
    if len(images) != len(labels) or not images.numel():
        raise InputError(
            f"{folder}: {split} needs some images and a label for each, got images of shape "
            f"{tuple(images.shape)} and {len(labels)} labels"
        )
    return images, labels.long()


def _find(folder: Path, stem: str, rank: int) -> Path:
    # Copies of MNIST differ in what stands before "idx".
    for path in sorted(folder.glob(f"{stem}[-.]idx{rank}-ubyte*")):
        if path.is_file():
            return path
    raise InputError(f"{folder}: has no {stem}-idx{rank}-ubyte, gzipped or not")
