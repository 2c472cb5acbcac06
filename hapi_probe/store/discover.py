"""Find the runs in a folder or under a URL."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from hapi_probe.errors import RunNotFoundError, StoreError
from hapi_probe.store import layout
from hapi_probe.store.folder import LocalFolder
from hapi_probe.store.location import folder_at

_DEPTH = 4


def find_runs(location: str) -> list[str]:
    """The location itself if it is a run, and else the runs below it, readable or not."""
    return list(_search(location, _DEPTH))


def remote_entries(url: str, kind: str) -> list[str]:
    """The names of the "file" or "directory" entries directly under a URL."""
    import fsspec

    try:
        files, path = fsspec.url_to_fs(url, skip_instance_cache=True)
        listed = files.ls(path, detail=True)
    except FileNotFoundError:
        return []
    except Exception as error:
        # Only its type: the text of a client's error can hold credentials.
        raise StoreError(f"{url} cannot be listed ({type(error).__name__}).") from None
    paths = {entry["name"].rstrip("/") for entry in listed if entry["type"] == kind}
    names = (found.rpartition("/")[2] for found in paths - {path.rstrip("/")})
    return sorted(name for name in names if name not in ("", ".", ".."))


def _search(location: str, depth: int) -> Iterator[str]:
    folder = folder_at(location)
    try:
        if folder.read(layout.METADATA) is not None:
            try:
                layout.read_root(folder)
            except RunNotFoundError:  # another program's zarr store
                return
            except StoreError:
                pass  # whoever opens it reports why
            yield location
        elif depth and isinstance(folder, LocalFolder):
            for name in _subfolders(folder.path):
                yield from _search(os.path.join(location, name), depth - 1)
        elif depth:
            for name in remote_entries(str(folder), "directory"):
                yield from _search(f"{folder}/{name}", depth - 1)
    except OSError:
        if depth == _DEPTH:
            raise


def _subfolders(path: Path) -> list[str]:
    if not path.is_dir():
        return []
    with os.scandir(path) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not e.name.startswith("."))
