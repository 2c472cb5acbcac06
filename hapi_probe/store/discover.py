"""Find the runs in a folder or under a URL."""

from __future__ import annotations

import os
import posixpath

from hapi_probe.errors import RunNotFoundError, StoreError
from hapi_probe.store import layout
from hapi_probe.store.folder import Folder
from hapi_probe.store.location import folder_at

_DEPTH = 4


def find_runs(location: str, depth: int = _DEPTH) -> list[str]:
    """The location itself if it is a run, and else the runs below it, readable or not."""
    folder = folder_at(location)
    try:
        if folder.read(layout.METADATA) is not None:
            return [location] if _is_run(folder) else []
        names = folder.names("directory") if depth else []
    except OSError:
        if depth == _DEPTH:
            raise
        return []
    join = posixpath.join if "://" in location else os.path.join
    return [run for name in names for run in find_runs(join(location, name), depth - 1)]


def _is_run(folder: Folder) -> bool:
    try:
        layout.read_root(folder)
    except StoreError as error:
        # A damaged run counts, and whoever opens it reports why. Another program's store does not.
        return not isinstance(error, RunNotFoundError)
    return True
