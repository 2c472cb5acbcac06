"""The manifest of a run's logs, which tells whether they need to be rebuilt."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from hapi_probe.dashboard.log import LogFile
from hapi_probe.errors import StoreError
from hapi_probe.store import layout, schema
from hapi_probe.store.folder import Folder, LocalFolder
from hapi_probe.store.marker import read_marker

_FILE_NAME = "seal.json"
_NAME = schema.matching(r"\w[\w.]{0,99}")
_FORM = schema.fields(
    {
        "run_id": str,
        "steps": layout.COUNTERS,
        "all_ranks": bool,
        "logs": schema.named(_NAME, tuple[_NAME, schema.BYTES, schema.COUNT]),  # type: ignore[valid-type]
    }
)


@dataclass
class Manifest:
    """The steps, sizes and checksums of a run's logs when they were last closed."""

    run_id: str
    steps: dict[str, int] = field(default_factory=dict)  # how many of each mode are drawn
    all_ranks: bool = True
    # By the name of a log's folder: the file's name, size and checksum.
    logs: dict[str, tuple[str, int, int]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        try:
            stored = schema.decode(LocalFolder(folder).read(_FILE_NAME) or b"", _FILE_NAME)
            schema.check(stored, _FORM, _FILE_NAME)
        except (OSError, StoreError):
            return None
        logs = {key: tuple(log) for key, log in stored["logs"].items()}
        return layout.from_fields(cls, stored | {"logs": logs})

    def write(self, folder: Path) -> None:
        LocalFolder(folder).write({_FILE_NAME: json.dumps(vars(self)).encode()})

    def add(self, log: LogFile) -> None:
        self.logs[log.path.parent.name] = log.path.name, log.size, log.checksum

    def matches(self, folder: Path, contents: bool) -> bool:
        """Whether the logs have their sizes, and with `contents` their checksums too."""
        for key, (name, size, checksum) in self.logs.items():
            path = folder / key / name
            if (path.stat().st_size if path.is_file() else 0) != size:
                return False
            if size and contents and _checksum(path) != checksum:
                return False
        return True


def committed_steps(folder: Folder, run_id: str) -> dict[str, int]:
    marker = read_marker(folder, run_id, 0)
    return {mode: steps for mode, steps in marker.next_step.items() if steps} if marker else {}


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
    return checksum
