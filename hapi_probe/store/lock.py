"""Lets one process at a time claim a folder among those of one parent."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

LOCK_FILE = ".hapi-probe.lock"


@contextlib.contextmanager
def locked(parent: Path) -> Iterator[None]:
    """Lock the folder by `flock`, which leaves no file; without that, by a short-lived file."""
    parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if not _flock(parent, stack):
            import filelock

            # Windows frees the lock of a process that dies. A soft lock names its owner instead.
            kind = filelock.FileLock if sys.platform == "win32" else filelock.SoftFileLock
            stack.enter_context(kind(_lock_file(parent)))
        yield


def _flock(parent: Path, stack: contextlib.ExitStack) -> bool:
    if sys.platform != "win32":
        with contextlib.suppress(ImportError, OSError):  # some network file systems have no locks
            import fcntl

            descriptor = os.open(parent, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            return True
    return False


def _lock_file(parent: Path) -> Path:
    try:
        (trial := parent / f"{LOCK_FILE}.{uuid.uuid4().hex}").touch()
        trial.unlink()
    except PermissionError:  # C:\ takes folders, and no files
        name = f"{zlib.crc32(os.fsencode(os.path.normcase(parent.resolve()))):x}{LOCK_FILE}"
        return Path(tempfile.gettempdir(), name)
    return parent / LOCK_FILE
