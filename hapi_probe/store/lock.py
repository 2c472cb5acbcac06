"""Lets one process at a time claim a folder among those of one parent."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from hapi_probe.errors import StoreError
from hapi_probe.store.held import patiently
from hapi_probe.store.marker import Marker, this_writer

LOCK_FILE = ".hapi-probe.lock"
# How much longer than a silent writer an owner that cannot be seen counts as alive.
GRACE_SECONDS = 30.0
_NAP_SECONDS = 0.02


@contextlib.contextmanager
def locked(parent: Path) -> Iterator[None]:
    """By `flock`, which leaves no file; without it, by a file that names its owner."""
    parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if not _flock(parent, stack):
            try:
                _take(parent / LOCK_FILE, stack)
            except PermissionError:  # C:\ takes folders, and no files
                name = f"{zlib.crc32(os.fsencode(os.path.normcase(parent.resolve()))):x}{LOCK_FILE}"
                _take(Path(tempfile.gettempdir(), name), stack)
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


def _take(path: Path, stack: contextlib.ExitStack) -> None:
    own = json.dumps([this_writer(), uuid.uuid4().hex]).encode()
    stack.callback(_remove_if, path, own)
    seen, since = None, 0.0
    while not _created(path, own):
        if (content := _content(path)) != seen:
            seen, since = content, time.time()
        if content is not None and not _has_live_owner(content, since):
            _take_from_the_dead(path, content)
        time.sleep(_NAP_SECONDS)


def _created(path: Path, content: bytes) -> bool:
    try:
        # Windows refuses the name of a file that is just being deleted.
        file = patiently(lambda: open(path, "xb"), path, 1.0)  # noqa: SIM115
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        patiently(path.unlink, path)
        raise
    return True


def _content(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return patiently(path.read_bytes, path)
    return None


def _has_live_owner(content: bytes, since: float) -> bool:
    owner = Marker(heartbeat=since + GRACE_SECONDS)
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
        return Marker(writer=json.loads(content)[0], heartbeat=owner.heartbeat).is_live
    return owner.is_live  # it has not written its name yet


def _take_from_the_dead(path: Path, content: bytes) -> None:
    """One waiter at a time, or a second would remove the lock that the first has just taken."""
    turn = path.with_name(f"{path.name}.removing")
    deadline = time.monotonic() + GRACE_SECONDS
    while not _created(turn, b""):
        if time.monotonic() > deadline:
            raise StoreError(f"A process that was killed left {turn}. Delete that file.")
        time.sleep(_NAP_SECONDS)
    try:
        _remove_if(path, content)
    finally:
        patiently(turn.unlink, turn)


def _remove_if(path: Path, content: bytes) -> None:
    if _content(path) == content:
        patiently(lambda: path.unlink(missing_ok=True), path)
