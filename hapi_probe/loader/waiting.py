"""The batches that a script has fetched, and that have not fed a step yet."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

from hapi_probe.loader.recent import arrays_of, let_go
from hapi_probe.step import LoadedBatch

MOST_WAITING = 256


class FetchedBatch(Protocol):
    """A batch, and as `source` the pass over a loader that gave it, which has `is_over`."""

    @property
    def batch(self) -> LoadedBatch: ...

    @property
    def source(self) -> Any: ...


F = TypeVar("F", bound=FetchedBatch)


class WaitingBatches(Generic[F]):
    """Finds the batch that is about to feed a step, in a loop that marks nothing.

    A batch waits until `take` removes it, or until the script has released its tensors.
    """

    def __init__(self) -> None:
        self._waiting: collections.deque[F] = collections.deque(maxlen=MOST_WAITING)
        self._held: list[F] = []  # the batches that are still held, and not only weakly

    def add(self, fetched: F) -> None:
        """Add a batch that has just been fetched, and release those of passes that have ended."""
        self._waiting.append(fetched)
        held, self._held = self._held, [fetched]
        for earlier in held:
            if earlier.source is not fetched.source and earlier.source.is_over:
                let_go(earlier.batch)  # no next batch of its own pass will do that
            elif earlier.batch.value is not None:
                self._held.append(earlier)

    def take(self, batch: LoadedBatch) -> None:
        """Remove `batch`, which feeds a step, along with those that the script has released."""
        kept = []
        for one in self._waiting:
            if one.batch is not batch and arrays_of(one.batch):
                kept.append(one)
                if one.batch.source is batch.source:
                    one.batch.mode = batch.mode
        self._waiting = collections.deque(kept, MOST_WAITING)

    def holding(self, given: Sequence[Any]) -> F | None:
        """Return the batch that holds one of the `given` tensors, if there is one."""
        ids = set(map(id, given))
        for waiting in self._waiting:
            if not ids.isdisjoint(map(id, arrays_of(waiting.batch))):
                return waiting
        return None

    def of(self, source: Any) -> list[F]:
        """Return the batches of the pass `source` that the script still holds, oldest first."""
        return [one for one in self._waiting if one.source is source and arrays_of(one.batch)]

    def has_running_pass(self) -> bool:
        """Return True if the script holds a batch of a pass that is not over."""
        return any(not one.source.is_over and arrays_of(one.batch) for one in self._waiting)

    def clear(self) -> None:
        self._waiting.clear()
        self._held = []
