"""Output files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from hapi_probe.errors import OptionError
from hapi_probe.text import listing


def checked_suffix(path: Path, choices: Sequence[str]) -> str:
    if path.is_dir():
        raise OptionError(f"{path} is a folder. Name a file, such as {path / 'out'}{choices[0]}.")
    if path.suffix.lower() not in choices:
        raise OptionError(f"{path} must end in one of {listing(choices)}, which sets its format.")
    return path.suffix.lower()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an exception."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:40]}.{os.urandom(4).hex()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        if error.filename in (None, str(partial)) and error.errno:
            error.filename = str(path)
        raise
