"""Files that wait in memory while another program holds the ones that they replace."""

from __future__ import annotations

from collections.abc import Mapping

from hapi_probe.store.folder import Folder, LocalFolder
from hapi_probe.store.held import HeldError

MOST_BYTES = 64_000_000


class Backlog:
    """Writes to a folder, and keeps the latest content of each file that cannot be written yet."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._waiting: dict[str, bytes] = {}

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write these now if that can be done."""
        self.add(files)
        if not self._try(list(files)) and sum(map(len, self._waiting.values())) > MOST_BYTES:
            self.flush(insist=True)

    def add(self, files: Mapping[str, bytes]) -> None:
        self._waiting.update(files)

    def flush(self, insist: bool) -> bool:
        """Whether nothing waits any more. With `insist`, a file that stays held is an error."""
        return self._try(list(self._waiting), insist)

    def _try(self, keys: list[str], insist: bool = False) -> bool:
        if insist or not isinstance(self._folder, LocalFolder):
            self._folder.write({key: self._waiting[key] for key in keys})
            for key in keys:
                del self._waiting[key]
            return True
        for key in keys:
            try:
                self._folder.write({key: self._waiting[key]}, retry=False)
            except HeldError:
                # Each held file costs a wait, so the rest are left, and go first the next time.
                self._waiting[key] = self._waiting.pop(key)
                return False
            del self._waiting[key]
        return True
