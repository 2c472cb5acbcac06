"""The names and constants of the on-disk format, which docs/format.md describes."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
from typing import Any, TypeVar

from hapi_probe.errors import RunNotFoundError, StoreError
from hapi_probe.record import MAX_DIMENSIONS
from hapi_probe.store.folder import Folder

T = TypeVar("T")

FORMAT = "hapi-probe"
FORMAT_VERSION = 1
METADATA = "zarr.json"
DASHBOARD = "dashboard"
# An empty file, which can still be made when the disk is too full for a new marker.
INCOMPLETE_FLAG = "incomplete"

INDEX_COLUMNS = (
    *("step", "epoch", "array", "offset", "sample_offset", "active_offset", "units", "ndim"),
    *(f"shape_{axis}" for axis in range(MAX_DIMENSIONS)),
)
STEP, EPOCH, ARRAY, OFFSET, SAMPLE_OFFSET, ACTIVE_OFFSET, UNITS, NDIM, SHAPE = range(9)
VALUES = "values"

_PLAIN = re.compile(r"[a-z0-9]([a-z0-9_.-]{0,62}[a-z0-9_])?")
_RESERVED = re.compile(r"zarr\.json.*|(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


def key_for(name: str) -> str:
    """A folder name for any text: safe on every file system, and different for different texts."""
    if _PLAIN.fullmatch(name) and not _RESERVED.fullmatch(name):
        return name
    hashed = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:12]
    readable = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:40]
    return f"{readable or 'x'}~{hashed}"


def rank_key(rank: int) -> str:
    return f"rank{rank}"


def rank_count(root: dict[str, Any]) -> int:
    return max(segment["ranks"] for segment in root["segments"])


def group_metadata(attributes: dict[str, Any] | None = None) -> bytes:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    return json.dumps(document, allow_nan=False).encode()


def attributes_of(content: bytes, where: str) -> dict[str, Any]:
    try:
        return dict(json.loads(content)["attributes"])
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{where} is damaged: it is not a zarr group's metadata.") from error


def from_fields(cls: type[T], stored: dict[str, Any]) -> T:
    """A dataclass from stored fields: unknown ones are ignored, and absent ones get defaults."""
    known = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in stored.items() if name in known})


def read_root(folder: Folder) -> dict[str, Any]:
    """The attributes of a run's root, if this release can read the run."""
    content = folder.read(METADATA)
    if content is None:
        state = "is not a run: it has no zarr.json" if folder.holds_files() else "holds no run"
        raise RunNotFoundError(f"{folder} {state}. Give the folder that was a Probe's `out`.")
    root = attributes_of(content, f"{folder}/{METADATA}")
    if root.get("format") != FORMAT:
        raise RunNotFoundError(f"{folder} is not a run: it is a zarr store of another program.")
    version = root.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise StoreError(
            f"{folder} has format version {version!r}, which is newer than the version "
            f"{FORMAT_VERSION} that this hapi-probe reads. Upgrade hapi-probe to open it."
        )
    if not {"id", "segments"} <= root.keys():
        raise StoreError(f"{folder}/{METADATA} is damaged: it lacks the run's id or segments.")
    return root
