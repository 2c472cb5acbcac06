"""A VisualDL log file that never ends in half a record.

VisualDL's own writer hides write errors, starts a new file that hides the old one, and can leave
a torn record, which stops its server from starting.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

# The viewer reads only the last-named file of a folder, so every call appends to this one.
FILE_NAME = "vdlrecords.probe.log"


class LogFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._waiting: list[bytes] = []

    def add(self, record: Any) -> None:
        content = record.SerializeToString()
        self._waiting.append(struct.pack("<Q", len(content)) + content)

    def flush(self) -> None:
        if not self._waiting:
            return
        content, self._waiting = memoryview(b"".join(self._waiting)), []
        self.path.parent.mkdir(exist_ok=True)
        with open(self.path, "ab", buffering=0) as file:
            whole = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(whole)
                raise
