"""A stand-in for a loader that knows each batch's samples, and never hangs on a fault."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from paddle.io import DataLoader

from hapi_probe.bridge.batches import row_count
from hapi_probe.bridge.loader_fetch import Explainer, Fault, Note, Source
from hapi_probe.bridge.loader_iter import Tap, ThreadIterator, WorkerIterator
from hapi_probe.bridge.loader_rows import as_indices
from hapi_probe.errors import ProbeError

# A reader that finishes no sample in this time is waiting, perhaps for the training loop.
_PAUSE_PATIENCE_SECONDS = 5.0


@dataclasses.dataclass
class Handed:
    """A batch that was handed out, and what is known of its rows."""

    batch: Any = None
    asked: Any = None  # what the sampler gave
    indices: np.ndarray | None = None
    padding: np.ndarray | None = None
    places: np.ndarray | None = None  # the indices, or the rows' places in a stream
    note: Note | None = None


class Listener(Explainer, Protocol):
    """Judges what the watch sees. Beyond `Explainer`, all of it runs in the user's thread."""

    def handed(self, watched: WatchedLoader) -> None: ...

    def ended(self, batches: int, fault: Fault | None) -> None: ...

    def slowest_transform(self) -> tuple[str, float] | None: ...


class LoaderStandIn(Iterable[Any]):
    """Has the length and the attributes of `_loader`, and like a DataLoader can be called."""

    _loader: Any

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # a stream has no length to decide it

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __call__(self) -> Iterator[Any]:
        return iter(self)


class WatchedLoader(LoaderStandIn):
    """Iterates like `loader`. `indices` and `padding` describe the batch last handed out."""

    def __init__(self, loader: Any, listener: Listener) -> None:
        self._loader, self._listener = loader, listener
        self._readings: list[_Reading] = []
        self.latest = Handed()
        self.previous = Handed()

    @property
    def indices(self) -> np.ndarray | None:
        """The dataset index of each row: None, or -1 for a row, where it cannot be known."""
        return self.latest.indices

    @property
    def padding(self) -> np.ndarray | None:
        """Which rows only fill up this rank's share; None if there are none."""
        return self.latest.padding

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the reader thread out of the sampler, the dataset and `collate_fn`."""
        with contextlib.ExitStack() as stack:
            if isinstance(self._loader, WatchedLoader):
                stack.enter_context(self._loader.paused())
            for reading in list(self._readings):
                if reading.hold():
                    stack.callback(reading.tap.reading.release)
            yield

    def slowest_transform(self) -> tuple[str, float] | None:
        """The slowest step of reading, and its seconds per sample, from a few reads on the side."""
        with self.paused():
            return self._listener.slowest_transform()

    def close(self) -> None:
        """End every open pass, with its thread and workers."""
        for reading in list(self._readings):
            reading.close()
        self.latest = dataclasses.replace(self.latest, batch=None)
        self.previous = Handed()


def unwatched(loader: Any) -> Any:
    """The user's own loader."""
    while isinstance(loader, WatchedLoader):
        loader = loader._loader
    return loader


class _Reading:
    """One pass of a DataLoader's reader, or of any other iterable."""

    def __init__(
        self, watched: WatchedLoader, start: Callable[[Tap], Any], *, outer: bool = False
    ) -> None:
        self._outer = outer  # another reading lies beneath, and judges how the pass ended
        self.tap = Tap(Source.of(watched._loader), watched._listener)
        self.latest = Handed()
        self.count = 0
        self._watched, self._pid = watched, os.getpid()
        self._iterator: Any = None
        watched._readings.append(self)
        try:
            self._iterator = start(self.tap)
        except BaseException as error:
            self._end("start", error)

    def __iter__(self) -> _Reading:
        return self

    def __len__(self) -> int:
        return len(self._watched)

    def __next__(self) -> Any:
        if self._iterator is None:
            raise StopIteration
        try:
            batch = next(self._iterator)
        except BaseException as error:
            self._end("worker", error)
            raise StopIteration from None
        self.count += 1
        self.latest = self._describe(batch)
        return batch

    def _end(self, stage: str, error: BaseException) -> None:
        tap = self.tap
        if isinstance(error, (ProbeError, Warning)) or not isinstance(error, Exception):
            self.close()
            raise error
        if not isinstance(error, StopIteration):
            tap.fail(stage, error)
        self.close()
        if tap.fault is not None and isinstance(tap.fault.error, KeyboardInterrupt):
            raise tap.fault.error
        if tap.fault is not None or not self._outer:
            self._watched._listener.ended(self.count, tap.fault)

    def _describe(self, batch: Any) -> Handed:
        tap, source = self.tap, self.tap.source
        if not tap.notes:
            return Handed(batch)
        note = tap.notes.popleft()
        asked, padding = (None, None) if source.stream else tap.drawn.popleft()
        if len(self._watched._loader.places) > 1:  # several batches at once, in a static program
            tap.notes.clear()
            return Handed(batch)
        if not source.batched:
            rows = row_count(batch)
            indices = as_indices([asked] * rows) if rows and not source.stream else None
            return Handed(batch, asked, indices, None, indices, note)
        order = note.order
        if source.stream:
            if order is None or note.stream_start is None or source.workers > 1:
                return Handed(batch, note=note)
            places = np.where(order < 0, -1, order + note.stream_start)
            return Handed(batch, places=places, note=note)
        indices = as_indices(asked)
        if source.collate_fn is not None:
            if order is None or indices is None:
                return Handed(batch, asked, note=note)
            indices = np.where(order < 0, -1, indices[order])
            padding = None if padding is None else padding[order] & (order >= 0)
        return Handed(batch, asked, indices, padding, indices, note)

    def hold(self) -> bool:
        """Take the reader's lock, waiting for as long as the reader gets on with its batch."""
        seen = None
        while not self.tap.reading.acquire(timeout=_PAUSE_PATIENCE_SECONDS):
            samples = [] if self.tap.fetcher is None else self.tap.fetcher.samples
            if not samples or seen == (seen := (id(samples), len(samples))):
                return False
        return True

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if self._pid != os.getpid():  # a fork collected its copy: the workers are not its own
            return
        if self in self._watched._readings:
            self._watched._readings.remove(self)
        if isinstance(iterator, (ThreadIterator, WorkerIterator, _Pass)):
            iterator.finish()


class _Pass:
    """The iterator that the loop holds. Dropping it, as `break` does, ends the pass."""

    def __init__(self, watched: WatchedLoader) -> None:
        self._watched = watched
        self._inner: list[_Reading] = []  # the passes that a subclass's own __iter__ started
        self._reading: _Reading | None = None
        loader = watched._loader
        if not isinstance(loader, DataLoader):
            outer = isinstance(loader, WatchedLoader)
            self._reading = _Reading(watched, lambda tap: iter(loader), outer=outer)
        elif type(loader).__iter__ is DataLoader.__iter__:
            self._reading = _read(watched)
        else:
            inner = self._inner
            self._reading = _Reading(watched, lambda tap: _reworked(watched, inner), outer=True)

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._watched)

    def __next__(self) -> Any:
        watched, reading = self._watched, self._reading
        assert reading is not None
        try:
            batch = next(reading)
            watched.previous, watched.latest = watched.latest, self._describe(reading)
            watched._listener.handed(watched)
        except BaseException:
            self.finish()
            raise
        return batch

    def _describe(self, reading: _Reading) -> Handed:
        if isinstance(self._watched._loader, WatchedLoader):
            return self._watched._loader.latest
        if len(self._inner) == 1 and self._inner[0].count == reading.count:
            inner, batch = self._inner[0].latest, reading.latest.batch
            if row_count(inner.batch) == row_count(batch):
                return dataclasses.replace(inner, batch=batch)
        return reading.latest

    def finish(self) -> None:
        for reading in (*self._inner, self._reading):
            if reading is not None:
                reading.close()

    __del__ = finish


def _read(watched: WatchedLoader) -> _Reading:
    loader = watched._loader
    start = WorkerIterator.start if loader.num_workers else ThreadIterator
    return _Reading(watched, lambda tap: start(loader, tap))


def _reworked(watched: WatchedLoader, readings: list[_Reading]) -> Iterator[Any]:
    """Run a subclass's own `__iter__`, with the watch where it calls `super().__iter__()`."""

    class Watching(DataLoader):
        def __iter__(self) -> _Reading:
            readings.append(_read(watched))
            return readings[-1]

    kind = type(watched._loader)
    twin: Any = object.__new__(type(kind.__name__, (kind, Watching), {}))
    twin.__dict__ = vars(watched._loader)
    return iter(twin)
