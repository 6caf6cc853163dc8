import os
from http.client import HTTPException
from pathlib import Path

import torch

from torchx_ops.errors import InputError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchx_ops")


def download_once(url: str, path: Path, sha256: str | None = None) -> Path:
    """The file gets its name only once it is whole, and its hash has matched."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), hash_prefix=sha256)
        except (OSError, HTTPException, RuntimeError) as error:
            raise InputError(f"could not download {url}: {error}") from None
    return path
