"""Where a run's files live, and the few things that the store does with them."""

from __future__ import annotations

import abc
import contextlib
import os
import random
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Literal

from hapi_probe.store.schema import MAX_JSON_BYTES, damaged

EntryKind = Literal["file", "directory"]
_random = random.Random()  # not the global one, which training may draw from


class Folder(abc.ABC):
    """A run's files, addressed by relative path. `str()` gives a location fit to print."""

    @property
    def location(self) -> Path | str:
        """The absolute path, or the URL."""
        return str(self)

    @abc.abstractmethod
    def read(self, key: str, limit: int = MAX_JSON_BYTES) -> bytes | None:
        """The file's content, or None if there is none. One of over `limit` bytes is damaged."""

    @abc.abstractmethod
    def names(self, kind: EntryKind, key: str = "") -> list[str]:
        """The sorted names of the files or directories directly under `key`, if it exists."""

    @abc.abstractmethod
    def write(self, files: Mapping[str, bytes], *, retry: bool = True) -> None:
        """Write the files, each one whole or not at all."""

    @abc.abstractmethod
    def create(self, key: str, content: bytes) -> None:
        """Write a run's first file; FileExistsError if somebody else just did."""

    @abc.abstractmethod
    def remove(self, key: str) -> None:
        """Remove a file, if it is there."""

    @abc.abstractmethod
    def holds_files(self) -> bool: ...

    @abc.abstractmethod
    def walk(self) -> list[str]:
        """The key of every file and link, hidden ones too, and `key/` for an empty directory."""

    @abc.abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove these keys of `walk`, and the directories that this leaves empty."""

    def outlast_outages(self) -> None:  # noqa: B027
        """From now on, retry failed requests for a while instead of raising at once."""

    def _check_size(self, key: str, size: int, limit: int) -> None:
        if size > limit:
            raise damaged(f"{self}/{key}", f"it has {size:,} bytes, and may have {limit:,}")


class LocalFolder(Folder):
    """A folder on this machine's file system."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, since a script may change its directory while it trains.
        self.path = Path(os.path.abspath(os.path.expanduser(path)))

    @property
    def location(self) -> Path:
        return self.path

    def __str__(self) -> str:
        try:
            return str(self.path.relative_to(Path.cwd()))
        except (ValueError, OSError):
            return str(self.path)

    def read(self, key: str, limit: int = MAX_JSON_BYTES) -> bytes | None:
        try:
            found = os.stat(f"{self.path}/{key}")
            if not stat.S_ISREG(found.st_mode):  # a pipe or a device might never end
                raise damaged(f"{self}/{key}", "it is not a regular file")
            self._check_size(key, found.st_size, limit)
            with open(f"{self.path}/{key}", "rb", buffering=0) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, kind: EntryKind, key: str = "") -> list[str]:
        is_wanted = Path.is_dir if kind == "directory" else Path.is_file
        return sorted(path.name for path in (self.path / key).glob("[!.]*") if is_wanted(path))

    def write(self, files: Mapping[str, bytes], *, retry: bool = True) -> None:
        for key, content in files.items():
            path = f"{self.path}/{key}"
            try:
                replace_file(path, content)
            except FileNotFoundError:
                # Only the last level, so that a run which was deleted is not half made again.
                if "/" not in key:
                    raise
                os.mkdir(os.path.dirname(path))
                replace_file(path, content)

    def create(self, key: str, content: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if (self.path / key).exists():
            raise FileExistsError(self.path / key)
        self.write({key: content})

    def remove(self, key: str) -> None:
        (self.path / key).unlink(missing_ok=True)

    def holds_files(self) -> bool:
        return any(self.path.iterdir()) if self.path.is_dir() else self.path.exists()

    def walk(self) -> list[str]:
        keys, directories = [], [""]
        for directory in directories:
            with os.scandir(self.path / directory) as listed:
                entries = list(listed)
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    directories.append(f"{directory}{entry.name}/")
                else:
                    keys.append(directory + entry.name)
            if directory and not entries:
                keys.append(directory)
        return sorted(keys)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            if not key.endswith("/"):
                self.remove(key)
            with contextlib.suppress(OSError):  # it still holds something
                while key := key.rpartition("/")[0]:
                    (self.path / key).rmdir()


def replace_file(path: str | Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, atomically, if the block raises nothing."""
    name = f".{os.getpid()}-{_random.getrandbits(32):x}.partial"
    partial = os.path.join(os.path.dirname(path), name)
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.errno and error.filename in (None, partial):
            error.filename = str(path)
        raise
