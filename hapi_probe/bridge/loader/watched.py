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
from hapi_probe.bridge.loader.iterators import ReaderChannel, ThreadIterator, WorkerIterator
from hapi_probe.bridge.loader.rows import as_indices
from hapi_probe.bridge.loader.source import BatchInfo, LoaderFault, ReaderListener, Source
from hapi_probe.errors import ProbeError

# A reader that finishes no sample in this time is waiting, perhaps for the training loop.
_PAUSE_PATIENCE_SECONDS = 5.0


@dataclasses.dataclass
class LoadedBatch:
    """A batch that was handed out, and what is known of its rows."""

    batch: Any = None
    sampler_keys: Any = None  # what the sampler gave
    indices: np.ndarray | None = None
    padding: np.ndarray | None = None
    positions: np.ndarray | None = None  # the indices, or the rows' places in a stream
    info: BatchInfo | None = None


class LoaderListener(ReaderListener, Protocol):
    """Judges what the watch sees. Beyond `ReaderListener`, all of it runs in the user's thread."""

    def handed(self, watched: WatchedLoader) -> None: ...

    def ended(self, batches: int, fault: LoaderFault | None) -> None: ...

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

    def __init__(self, loader: Any, listener: LoaderListener) -> None:
        self._loader, self._listener = loader, listener
        self._readings: list[_Reading] = []
        self.latest = LoadedBatch()
        self.previous = LoadedBatch()

    @property
    def indices(self) -> np.ndarray | None:
        """The dataset index of each row: None, or -1 for a row, where it cannot be known."""
        return self.latest.indices

    @property
    def padding(self) -> np.ndarray | None:
        """Which rows only fill up this rank's share; None if there are none."""
        return self.latest.padding

    def __iter__(self) -> Iterator[Any]:
        return _WatchedIterator(self)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the reader thread out of the sampler, the dataset and `collate_fn`."""
        with contextlib.ExitStack() as stack:
            if isinstance(self._loader, WatchedLoader):
                stack.enter_context(self._loader.paused())
            for reading in list(self._readings):
                if reading.hold():
                    stack.callback(reading.channel.reading.release)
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
        self.previous = LoadedBatch()


def unwatched(loader: Any) -> Any:
    """The user's own loader."""
    while isinstance(loader, WatchedLoader):
        loader = loader._loader
    return loader


class _Reading:
    """One pass of a DataLoader's reader, or of any other iterable."""

    def __init__(
        self, watched: WatchedLoader, start: Callable[[ReaderChannel], Any], *, outer: bool = False
    ) -> None:
        self._outer = outer  # another reading lies beneath, and judges how the pass ended
        self.channel = ReaderChannel(Source.of(watched._loader), watched._listener)
        self.latest = LoadedBatch()
        self.count = 0
        self._watched, self._pid = watched, os.getpid()
        self._iterator: Any = None
        watched._readings.append(self)
        try:
            self._iterator = start(self.channel)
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
        channel = self.channel
        if isinstance(error, (ProbeError, Warning)) or not isinstance(error, Exception):
            self.close()
            raise error
        if not isinstance(error, StopIteration):
            channel.fail(stage, error)
        self.close()
        if channel.fault is not None and isinstance(channel.fault.error, KeyboardInterrupt):
            raise channel.fault.error
        if channel.fault is not None or not self._outer:
            self._watched._listener.ended(self.count, channel.fault)

    def _describe(self, batch: Any) -> LoadedBatch:
        channel, source = self.channel, self.channel.source
        if not channel.infos:
            return LoadedBatch(batch)
        info = channel.infos.popleft()
        sampler_keys, padding = (None, None) if source.stream else channel.drawn.popleft()
        if len(self._watched._loader.places) > 1:  # several batches at once, in a static program
            channel.infos.clear()
            return LoadedBatch(batch)
        if not source.batched:
            rows = row_count(batch)
            indices = as_indices([sampler_keys] * rows) if rows and not source.stream else None
            return LoadedBatch(batch, sampler_keys, indices, None, indices, info)
        order = info.order
        if source.stream:
            if order is None or info.stream_start is None or source.workers > 1:
                return LoadedBatch(batch, info=info)
            positions = np.where(order < 0, -1, order + info.stream_start)
            return LoadedBatch(batch, positions=positions, info=info)
        indices = as_indices(sampler_keys)
        if source.collate_fn is not None:
            if order is None or indices is None:
                return LoadedBatch(batch, sampler_keys, info=info)
            indices = np.where(order < 0, -1, indices[order])
            padding = None if padding is None else padding[order] & (order >= 0)
        return LoadedBatch(batch, sampler_keys, indices, padding, indices, info)

    def hold(self) -> bool:
        """Take the reader's lock, waiting for as long as the reader gets on with its batch."""
        seen = None
        while not self.channel.reading.acquire(timeout=_PAUSE_PATIENCE_SECONDS):
            samples = [] if self.channel.fetcher is None else self.channel.fetcher.samples
            if not samples or seen == (seen := (id(samples), len(samples))):
                return False
        return True

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if self._pid != os.getpid():  # a fork collected its copy: the workers are not its own
            return
        if self in self._watched._readings:
            self._watched._readings.remove(self)
        if isinstance(iterator, (ThreadIterator, WorkerIterator, _WatchedIterator)):
            iterator.finish()


class _WatchedIterator:
    """The iterator that the loop holds. Dropping it, as `break` does, ends the pass."""

    def __init__(self, watched: WatchedLoader) -> None:
        self._watched = watched
        self._inner: list[_Reading] = []  # the passes that a subclass's own __iter__ started
        self._reading: _Reading | None = None
        loader = watched._loader
        if not isinstance(loader, DataLoader):
            outer = isinstance(loader, WatchedLoader)
            self._reading = _Reading(watched, lambda channel: iter(loader), outer=outer)
        elif type(loader).__iter__ is DataLoader.__iter__:
            self._reading = _read(watched)
        else:
            inner = self._inner
            self._reading = _Reading(watched, lambda channel: _reworked(watched, inner), outer=True)

    def __iter__(self) -> _WatchedIterator:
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

    def _describe(self, reading: _Reading) -> LoadedBatch:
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
    return _Reading(watched, lambda channel: start(loader, channel))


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
