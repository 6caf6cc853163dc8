"""The torchx-ops command."""

import argparse
import io
import re
import sys
from collections.abc import Sequence

import torch

from torchx_ops.cli import check, generate, predict, train
from torchx_ops.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="torchx-ops", description="Train and use text models on the torchx_ops kernels."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, predict, generate, check):
        command.add_parser(commands)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        options.run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        sys.stdout = None
        return 141
    except (InputError, FloatingPointError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"torchx-ops: {message}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or re.search("allocate|out of memory", str(error))
        ):
            raise
        print("torchx-ops: out of memory; try a smaller batch, length or model", file=sys.stderr)
        return 1
    return 0
