"""Watch every DataLoader of a script, and pass its batches to the session."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from paddle.io import DataLoader

from hapi_probe.bridge import tensors
from hapi_probe.bridge.patch import Patches
from hapi_probe.common.lines import distance_to_for
from hapi_probe.common.text import sentence, translatable, translated
from hapi_probe.errors import DataError
from hapi_probe.loader import every
from hapi_probe.loader.recent import let_go
from hapi_probe.loader.source import Source, WeakSource
from hapi_probe.loader.waiting import MOST_WAITING, WaitingBatches
from hapi_probe.loader.watched import WatchedLoader
from hapi_probe.loops.automatic import lazy_session
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.record import Note
from hapi_probe.step import LoadedBatch

# An abandoned iterator keeps prefetching, which uses random numbers. Keep this many alive so that
# seeds match a run without the Probe.
_MOST_DROPPED = 4
# The data checks that read samples are limited, as a script may rebuild its dataset each epoch.
_MOST_CHECKS = 8
_BEGAN_EARLIER = translatable(
    "Some sample indices are -1: a pass over a DataLoader had begun before the Probe was attached."
)


class Origin(NamedTuple):
    """How and where a network is called. Steps that begin with equal origins are alike."""

    network: int = 0  # its id; 0 for a static program
    training: bool = False
    has_gradient: bool = False
    asks_input_gradient: bool = False
    site: Hashable = None


@dataclass(eq=False)
class Feed:
    """What is known of one dataset's use, over all of its loaders and passes."""

    description: str = ""
    split: str | None = None  # once it has fed a step; it stays "train" if it ever trained
    # For each origin, the mode of the latest step that began so; None if it is in doubt.
    modes: dict[Origin, str | None] = field(default_factory=dict)
    # For each origin, from how many lines that latest step called a network.
    lines: dict[Origin, int] = field(default_factory=dict)
    # The origins of the steps that fed an update, each with the split that a loop's variable named.
    trained: set[tuple[Origin, str]] = field(default_factory=set)
    # Those that have also begun an evaluation, each with for how many more passes that may recur.
    mixed: collections.Counter[Origin] = field(default_factory=collections.Counter)
    # The origins of a step's first call and of a later one, where the two proved to be one step.
    joined: set[tuple[Origin, Origin]] = field(default_factory=set)
    # For such pairs, how often the later call has stayed in the step, and was no evaluation.
    kept: collections.Counter[tuple[Origin, Origin]] = field(default_factory=collections.Counter)


@dataclass(eq=False)
class LoaderPass:
    """One iteration of a DataLoader or of a `paddle.batch` reader, or one run of a plain loop."""

    feed: Feed
    split: str  # a guess, until one of its batches has fed a step
    number: int = 0  # among the passes over any DataLoader, from 1
    stand_in: Source | None = None  # replaces the loader, if the pass began before `attach`
    shuffles: bool = False
    length: int = 0  # in batches, where that is known
    is_exhausted: bool = False
    is_dropped: bool = False
    # How likely it is to count the epochs; empty unless a `for` statement fetches from it.
    rank: tuple[int, ...] | None = None
    is_one_draw: bool = False  # it was begun for one batch
    is_end_sent: bool = False  # `on_pass_end` was sent before its last steps were stored
    steps: collections.Counter[str] = field(default_factory=collections.Counter)  # begun, by mode
    epochs: set[str] = field(default_factory=set)  # the modes in which it has an epoch
    trained: set[tuple[Origin, str]] = field(default_factory=set)  # as in `Feed`, of this pass

    @property
    def is_over(self) -> bool:
        return self.is_exhausted or self.is_dropped


class Fetched(NamedTuple):
    """A batch, and the pass that gave it."""

    batch: LoadedBatch
    source: LoaderPass


class FetchListener(Protocol):
    """Is notified when the thread that runs the steps fetches a batch."""

    def before_fetch(self) -> None: ...

    def on_exhausted(self) -> None: ...

    def likely_split(self) -> str:
        """Return the probable split, "train" or "eval", of a loader that is first used now."""


class Loaders:
    """Watches each pass that begins, and chooses the pass that is a step's epoch."""

    listener: FetchListener

    def __init__(
        self, lazy_session: LazySession, failures: Failures, is_active: Callable[[], bool]
    ) -> None:
        self._lazy_session, self._failures, self._is_active = lazy_session, failures, is_active
        self.unfed = Feed()  # of the steps that no loader feeds
        self.passes = 0
        self._feeds: dict[int, Feed] = {}
        self._arriving: collections.deque[Fetched] = collections.deque(maxlen=MOST_WAITING)
        self.waiting: WaitingBatches[Fetched] = WaitingBatches()  # the session's, once it has any
        self.fresh: LoaderPass | None = None  # the pass that has given a batch since a step began
        self._looped: dict[LoaderPass, tuple[int, ...]] = {}  # fetched from since the last step
        self._earlier: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self._running: weakref.WeakSet[WatchedLoader] = weakref.WeakSet()
        self._dropped: list[Iterator[Any]] = []
        self._checks = 0
        self._is_open = True

    def open(self, patches: Patches) -> None:
        every.around_passes(patches, self._iterate)
        every.around_earlier_batches(patches, self._fetch_earlier)

    def close(self, end_passes: bool) -> None:
        """Stop watching. Without `end_passes`, iterators that the script holds keep working."""
        self._is_open = False
        self.forget()
        self._end_dropped(0)
        for watched in list(self._running) if end_passes else ():
            watched.close()

    def forget(self) -> None:
        self._arriving.clear()
        self.waiting.clear()
        self.fresh = None

    def holding(self, given: Sequence[Any]) -> Fetched | None:
        """Return the waiting batch that holds one of the `given` tensors, if there is one."""
        if self._arriving:
            self._take_arrivals()
        return self.waiting.holding(given)

    def feed_of(self, fetched: Fetched | None) -> Feed:
        """Return the feed of a call whose input is in `fetched`, or else in no waiting batch."""
        source = self.fresh if fetched is None else fetched.source
        return self.unfed if source is None else source.feed

    def epoch_of(self, source: LoaderPass | None) -> LoaderPass | None:
        """Return the pass that is the epoch of a training step on a batch of `source`.

        Of several loaders, that is the one which a `for` statement goes through, and of those the
        longest, since the others may be cycled. One that `next(iter(loader))` begins is no epoch.
        Call this once for each step, after its batch was handed over.
        """
        looped, self._looped, self.fresh = self._looped, {}, None
        if source is None or (len(looped) == 1 and source in looped):
            return source
        if running := [one for one in looped if not (one.is_over or one.feed.split == "eval")]:
            return max(running, key=looped.__getitem__)
        if source.is_dropped and source.length != 1 and not source.steps:
            source.is_one_draw = not self.waiting.of(source)
        return None if source.is_one_draw else source

    def next_in_line(self, rows: int | None, going_on: LoaderPass | None) -> Fetched | None:
        """Return the waiting batch from which the script probably computed a call's inputs.

        This guess only decides the epoch. Sample indices have to be proved separately.
        """
        source = self.fresh or going_on
        own = self.waiting.of(source)
        return next((w for w in own if w.batch.size == rows), own[0] if own else None)

    def confirm(self, fetched: Fetched, mode: str) -> None:
        """Note that `fetched` feeds a step of `mode`, and check data that is new in that split."""
        source, guard = fetched.source, self._lazy_session.session.guard
        split = "train" if source.feed.split == "train" else mode
        is_new, source.feed.split = source.feed.split != split, split
        if source.stand_in is not None:
            source.split = split
            if is_new:
                self._lazy_session.recorder.emit(Note(translated(_BEGAN_EARLIER)))
            return
        if source.split != split:
            guard.change_split(fetched.batch.source, source.split, split)
            source.split = split
        if is_new:
            self._checks += 1
            with (clock := self._lazy_session.session.clock):
                started = time.perf_counter()
                guard.check_in_use(fetched.batch, split, reads=self._checks <= _MOST_CHECKS)
                seconds = time.perf_counter() - started  # they belong to no step
                clock.lap_start, clock.probe = clock.lap_start + seconds, clock.probe - seconds

    def _new_pass(self, dataset: Any) -> LoaderPass:
        self.passes += 1
        if (feed := self._feeds.get(id(dataset))) is None:
            feed = self._feeds[id(dataset)] = Feed(description=lazy_session.loader(dataset))
            with contextlib.suppress(TypeError):  # a list takes no weak reference
                weakref.finalize(dataset, self._feeds.pop, id(dataset), None).atexit = False
        return LoaderPass(feed, feed.split or self.listener.likely_split(), self.passes)

    def _iterate(self, iterate: Any, loader: DataLoader) -> Iterator[Any]:
        if not self._is_active() or every.in_reader_thread():
            return iterate(loader)
        with self._failures:
            if self._lazy_session.is_own_thread():
                self.listener.before_fetch()
                self._end_dropped(_MOST_DROPPED)
            source, session = self._new_pass(loader.dataset), self._lazy_session.session
            split, guard = source.split, session.guard
            watched = WatchedLoader(loader, split, lambda own: guard.monitor_of(own, split))
            watched.clock = session.clock if self._lazy_session.is_own_thread() else watched.clock
            # Weakly, so that a pass that the script drops is freed at once, with its batches.
            watched.on_batch = functools.partial(self._arrived, weakref.ref(source))
            source.shuffles = every.shuffles(loader)
            source.length = every.batch_count(loader)
            self._running.add(watched)
            return _PassIterator(self, source, watched.iterate_as_data_loader(), loader)

    def fetch(self, source: LoaderPass, next_batch: Callable[[], Any]) -> Any:
        """Return `next_batch()`, and notify the listener of the fetch and of the pass's end."""
        if not (self._is_open and self._is_active()):
            return next_batch()
        is_own_thread = self._lazy_session.is_own_thread()
        with self._failures:
            if is_own_thread:
                self.listener.before_fetch()
                if source.rank is None:
                    distance = distance_to_for(sys._getframe())
                    source.rank = () if distance is None else (-distance, source.length)
                if source.rank:
                    self._looped[source] = source.rank
            try:
                return next_batch()
            except StopIteration:
                source.is_exhausted = True
                self._failures.pass_completed(source.split)
                if is_own_thread:
                    self.listener.on_exhausted()
                raise

    def drop(self, source: LoaderPass, iterator: Any, workers: int) -> None:
        """Note that the script has released its iterator over `source`."""
        source.is_dropped = not source.is_exhausted
        self._looped.pop(source, None)
        if self._is_open and source.is_dropped and not workers:
            self._dropped.append(iterator)

    def _end_dropped(self, most: int) -> None:
        while len(self._dropped) > most:
            self._dropped.pop(0).finish()  # type: ignore[attr-defined]

    def _fetch_earlier(self, fetch: Any, iterator: Any) -> Any:
        """Fetch a batch from an iterator that was created before the Probe was attached."""
        if not self._is_active() or every.in_reader_thread():
            return fetch(iterator)
        if (source := self._earlier.get(iterator)) is None or source.is_exhausted:
            source = self._earlier[iterator] = self._new_pass(every.dataset_of(iterator))
            source.stand_in = WeakSource(every.dataset_of(iterator), stream=True)

        def next_batch() -> Any:
            started = time.perf_counter()
            every.wait_for_batch(iterator, source.split)
            value = fetch(iterator)
            if self._lazy_session.is_own_thread():
                self._lazy_session.session.clock.data += time.perf_counter() - started
            for waiting in self.waiting.of(source)[:-1]:
                let_go(waiting.batch)
            size = tensors.first_length(value) or 0
            self._arrived(lambda: source, LoadedBatch(value, size, source.stand_in, source.split))
            return value

        return self.fetch(source, next_batch)

    def _arrived(self, source: Callable[[], LoaderPass | None], batch: LoadedBatch) -> None:
        if self._is_open and self._is_active() and (known := source()) is not None:
            self._arriving.append(Fetched(batch, known))
            if self._lazy_session.is_own_thread():  # and not one that fetches ahead for it
                self._take_arrivals()

    def _take_arrivals(self) -> None:
        """Pass the newly fetched batches to the session, in the thread that runs the steps."""
        while self._arriving:
            fetched = self._arriving.popleft()
            fetched.batch.mode = fetched.source.split
            self.waiting = self._lazy_session.session.remember(fetched)
            self.fresh = fetched.source


class _PassIterator:
    """The iterator that the script gets from `iter(loader)`. It reports to `Loaders`."""

    def __init__(
        self, loaders: Loaders, source: LoaderPass, iterator: Any, loader: DataLoader
    ) -> None:
        self._loaders, self._source, self._iterator = loaders, source, iterator
        self._workers, self._sampler = loader.num_workers, loader.batch_sampler
        self._error: DataError | None = None

    def __iter__(self) -> _PassIterator:
        return self

    def __len__(self) -> int:
        if self._sampler is None:
            raise TypeError(sentence("This DataLoader has no batch sampler to give a length."))
        return len(self._sampler)

    def __next__(self) -> Any:
        return self._loaders.fetch(self._source, self._next)

    def _next(self) -> Any:
        if self._error is not None:  # StopIteration would look like a normal end of the epoch
            again = type(self._error)(*self._error.args)
            vars(again).update(vars(self._error), is_counted=False)
            raise again from self._error.__cause__
        try:
            return next(self._iterator)
        except DataError as error:
            self._error, self._source.is_dropped = error, True
            raise

    def __del__(self) -> None:
        self._loaders.drop(self._source, self._iterator, self._workers)
