"""A run in object storage, through zarr's fsspec store."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import itertools
import os
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore

from hapi_probe.errors import MissingDependencyError, OptionError, StoreError
from hapi_probe.store.folder import Folder

T = TypeVar("T")

OUTAGE_VARIABLE = "HAPI_PROBE_OUTAGE_SECONDS"
_OUTAGE_SECONDS = 45.0
_REQUEST_SECONDS = 20.0
_PARALLEL_WRITES = 16
_SECRET_NAME = re.compile("key|secret|token|password|credential", re.IGNORECASE)


class RemoteFolder(Folder):
    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        if re.search(r"://[^/]*:.*@|\?", url):
            raise OptionError(
                "A run's URL is printed and stored, so it cannot hold credentials or a query. "
                "Give them in the environment or in `storage_options`."
            )
        self.url = url.rstrip("/")
        self._options = dict(options or {})
        # Set once a run has begun; until then a fault is reported at once.
        self._patience = 0.0
        settings = {"skip_instance_cache": True, **self._options}
        if self.url.startswith(("s3://", "s3a://")):
            settings.setdefault("use_listings_cache", False)
            # Retrying is done here, so that an outage has one limit.
            once = {"retries": {"total_max_attempts": 1}}
            settings["config_kwargs"] = once | settings.get("config_kwargs", {})
        try:
            self._store = FsspecStore.from_url(self.url, settings)
        except ImportError as error:
            raise MissingDependencyError(
                f"{self} needs a package that is not installed ({error}). For S3, install "
                "hapi-probe with its `s3` extra, or run `pip install s3fs`."
            ) from error
        except (ValueError, TypeError) as error:
            raise OptionError(f"{self} cannot be opened: {self._scrubbed(error)}") from None
        if "s3" in self._store.fs.protocol:
            closing = weakref.finalize(self, _disconnect, self._store.fs, os.getpid())
            closing.atexit = False
            atexit.register(closing)  # ahead of zarr's own handler, which stops its event loop

    def __str__(self) -> str:
        return self.url

    def outlast_outages(self) -> None:
        self._patience = float(os.environ.get(OUTAGE_VARIABLE, _OUTAGE_SECONDS))

    def read(self, key: str) -> bytes | None:
        buffer = self._request(lambda: self._store.get(key, default_buffer_prototype()))
        return None if buffer is None else buffer.to_bytes()

    def write(self, files: Mapping[str, bytes], *, retry: bool = True) -> None:
        as_buffer = default_buffer_prototype().buffer.from_bytes
        waiting = [(key, as_buffer(content)) for key, content in files.items()]

        async def put_some() -> None:
            puts = [self._store.set(key, value) for key, value in waiting[:_PARALLEL_WRITES]]
            # All must have ended before a retry, or a late one could overwrite a newer file.
            for outcome in await asyncio.gather(*puts, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

        while waiting:
            self._request(put_some, retry)
            del waiting[:_PARALLEL_WRITES]

    def create(self, key: str, content: bytes) -> None:
        path = f"{self._store.path}/{key}"
        try:
            self._request(lambda: self._store.fs._pipe_file(path, content, mode="create"))
        except StoreError:
            # Either somebody was faster, or this server has no conditional writes.
            if self.read(key) not in (None, content):
                raise FileExistsError(path) from None
            self.write({key: content})

    def remove(self, key: str) -> None:
        self._request(lambda: self._store.delete(key))

    def holds_files(self) -> bool:
        async def look() -> bool:
            fs, path = self._store.fs, self._store.path
            if "s3" in fs.protocol:
                # Asked directly: a listing through fsspec hides a missing bucket.
                bucket, _, prefix = path.partition("/")
                query = {"Bucket": bucket, "Prefix": prefix and f"{prefix}/", "MaxKeys": 1}
                return bool((await fs._call_s3("list_objects_v2", **query)).get("Contents"))
            return bool(await fs._find(path))

        return self._request(look)

    def clear(self) -> None:
        fs = self._store.fs
        files = self._request(lambda: fs._find(self._store.path))
        # The root's metadata goes last, so that what an interruption leaves is still a run.
        root = [file for file in files if file == f"{self._store.path}/zarr.json"]
        for some in ([file for file in files if file not in root], root):
            if some:
                self._request(functools.partial(fs._rm, some))

    def _request(self, start: Callable[[], Awaitable[T]], retry: bool = True) -> T:
        async def attempt() -> T:
            return await asyncio.wait_for(start(), _REQUEST_SECONDS if retry else 5)

        deadline = time.monotonic() + (self._patience if retry else 0)
        for attempts in itertools.count(1):
            try:
                return sync(attempt())
            except FileExistsError:
                raise
            except Exception as error:
                if attempts > 1 and time.monotonic() >= deadline:
                    problem = self._explained(error)
                    break
            time.sleep(min(0.1 * attempts, 1))
        self._patience = 0.0  # the outage is a long one: do not sit it out again
        # Raised out here, with no cause: a traceback would print the error unscrubbed.
        raise StoreError(f"{self} cannot be reached: {problem}")

    def _explained(self, error: Exception) -> str:
        advice = "Check the endpoint and the network."
        if isinstance(error, PermissionError) or "credentials" in str(error).lower():
            advice = "Check the credentials, and that they may read and write this bucket."
        elif isinstance(error, FileNotFoundError):
            advice = "Create the bucket first, or correct its name."
        return f"{type(error).__name__}: {self._scrubbed(error).rstrip('.')}. {advice}"

    def _scrubbed(self, error: Exception) -> str:
        text = re.sub(r"://[^/\s]*@", "://", str(error))
        for secret in _secrets({**os.environ, **self._options}):
            text = text.replace(secret, "***")
        return text


def _disconnect(fs: Any, owner: int) -> None:
    """s3fs leaves this to whoever runs it in their own event loop, and complains otherwise."""
    client = getattr(fs, "_s3creator", None)
    if client is not None and os.getpid() == owner:
        with contextlib.suppress(Exception):
            sync(client.__aexit__(None, None, None), timeout=2)


def _secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            yield value
