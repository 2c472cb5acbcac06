"""The passes over a `paddle.batch` reader, which are the epochs of a loop without a DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import paddle

from hapi_probe.bridge.patch import Patches
from hapi_probe.loops.automatic.loaders import Feed, LoaderPass

Reader = Callable[[], Iterator[Any]]


class Readers:
    """Tells which pass gave the latest batch. The batches themselves are left alone."""

    def __init__(self, is_followed: Callable[[], bool]) -> None:
        self._is_followed = is_followed
        self._latest: LoaderPass | None = None

    def open(self, patches: Patches) -> None:
        patches.wrap(paddle, "batch", self._batch)

    def take(self) -> LoaderPass | None:
        """Return the pass that has given a batch since the last step began, if it goes on."""
        latest, self._latest = self._latest, None
        return None if latest is None or latest.is_over else latest

    def _batch(self, batch: Callable[..., Reader], *args: Any, **kwargs: Any) -> Reader:
        reader, feed = batch(*args, **kwargs), Feed()

        def batch_reader() -> Iterator[Any]:
            this_pass = LoaderPass(feed, "train")
            try:
                for rows in reader():
                    if self._is_followed():
                        self._latest = this_pass
                    yield rows
            finally:
                # Not `is_exhausted`, which ends the epoch: a buffer may still hold its batches.
                this_pass.is_dropped = True

        return batch_reader
