"""Read trial batches as the loader would, going on past each bad sample."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import pickle
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from hapi_probe.bridge.batches import Path, mapped, to_numpy
from hapi_probe.bridge.loader.rows import RowOrder
from hapi_probe.bridge.loader.source import (
    ReadFailure,
    Source,
    become_worker,
    on_the_cpu,
    portable,
    row_order,
)
from hapi_probe.datacheck import plan
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.fields import Kind, Layout, kind_of, layout_of
from hapi_probe.datacheck.problem import Problem, index_of
from hapi_probe.datacheck.rules import aliasing
from hapi_probe.sandbox import isolation
from hapi_probe.sandbox.process import ChildFailed, ForkedGenerator, Heartbeat

_BATCHES_WATCHED_FOR_ALIASING = 2
_SECOND_READ_PATIENCE_SECONDS = 2.0


@dataclasses.dataclass
class CheckRequest:
    """A split to be judged. `only` replaces the sampler's batches."""

    source: Source
    split: str
    train: Source | None = None
    quick: bool = True
    ranks: tuple[int, int] | None = None
    only: list[list[Any]] | None = None

    def explainer(self) -> ReadErrorExplainer:
        return ReadErrorExplainer(self.source, self.split, self.train)


@dataclasses.dataclass
class TrialRead:
    """One batch in plain NumPy, or None if none could be made."""

    count: int = 0  # samples tried
    readable: int = 0
    batch: Any = None
    keys: list[Any] | None = None  # of each row
    layouts: list[Layout] = dataclasses.field(default_factory=list)  # of each sample
    marks: list[bytes] | None = None
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def odd_kinds(self) -> Iterator[tuple[int, Path, Kind, Kind]]:
        """Each row whose field differs in type or dtype from that of most rows."""
        if self.keys is None or len(self.layouts) != len(self.keys):
            return
        usual = dict(collections.Counter(self.layouts).most_common(1)[0][0])
        for row, layout in enumerate(self.layouts):
            for path, kind in layout:
                if path in usual and kind.dtype != usual[path].dtype:
                    yield row, path, kind, usual[path]


class Reader:
    """Reader `number` of `readers`. It is made in the main thread, as a loader's iterator is."""

    def __init__(
        self, request: CheckRequest, number: int, readers: int, forked: bool, heartbeat: Heartbeat
    ) -> None:
        self.request, self.source, self.heartbeat, self.forked = (
            request,
            request.source,
            heartbeat,
            forked,
        )
        self.explainer = request.explainer()
        self._order = RowOrder()
        self._stream: Iterator[Any] | None = None
        self._plan: Iterator[list[Any]] = iter(())
        self._opening = TrialRead()
        if forked:
            isolation.protect(self.source)
        stage = "sampler"
        try:
            self._plan = self._batches(number, readers)
            stage = "start"
            if self.source.workers:
                become_worker(self.source, number)
            if self.source.stream:
                self._stream = iter(self.source.dataset)
        except Exception as error:
            self._plan = iter(())
            self._fail(self._opening, ReadFailure(stage, error))

    def _batches(self, number: int, readers: int) -> Iterator[list[Any]]:
        request, source = self.request, self.source
        if source.stream:
            size = source.sampler.batch_size if source.batched else 1
            return (list(range(start, start + size)) for start in itertools.count(0, size))
        batches = (
            plan.batches(source, request.quick, request.ranks)
            if request.only is None
            else iter(request.only)
        )
        share = itertools.islice(batches, number, None, readers)
        # Workers agree on a random sampler's pass only while they share one seed.
        drawn_at_random = request.only is None and source.workers and plan.grid_of(source) is None
        return iter(list(share)) if drawn_at_random else share

    def reads(self) -> Generator[TrialRead, None, None]:
        if self._opening.problems:
            yield self._opening
        place = on_the_cpu if self.forked else contextlib.nullcontext
        for number in itertools.count():
            read = TrialRead()
            try:
                keys = next(self._plan)
            except StopIteration:
                return
            except Exception as error:
                self._fail(read, ReadFailure("sampler", error))
                yield read
                return
            with place():
                self._read(read, keys, number)
            self.heartbeat.beat()
            if self._stream is not None and not read.count:
                return
            yield read

    def _read(self, read: TrialRead, keys: list[Any], number: int) -> None:
        source, wanted = self.source, len(keys)
        watch = (
            aliasing.FirstSamples(self.explainer)
            if number < _BATCHES_WATCHED_FOR_ALIASING
            else None
        )
        good: list[tuple[Any, Any]] = []
        for key in keys:
            self.heartbeat.beat(index_of(key))
            try:
                sample = source.dataset[key] if self._stream is None else next(self._stream)
            except (Exception, SystemExit) as error:
                if self._stream is not None:
                    self._plan = iter(())
                    if isinstance(error, StopIteration):
                        break
                read.count += 1
                self._fail(read, ReadFailure("read", error, [key]))
                if self._stream is not None:
                    break
            else:
                read.count += 1
                good.append((key, sample))
                if watch is not None:
                    watch.add(key, sample)
        self.heartbeat.beat()
        read.readable = len(good)
        if source.stream and source.drop_last and read.count < wanted and not read.problems:
            read.count = 0
        if not good or not read.count:
            return
        if source.workers > 1:
            read.marks = aliasing.marks(source, [sample for _, sample in good], number)
        if watch is not None:
            read.problems += watch.shared_buffer()
        self._collate(read, good)
        if watch is not None and not read.problems and not number:
            read.problems += self._second_read(watch)

    def _second_read(self, watch: aliasing.FirstSamples) -> list[Problem]:
        """In a fork of its own: a dataset that counts its reads must not get one too many."""
        if not watch.keeps_changes:
            return []
        if not self.forked:
            return watch.changed_by_reading()

        def work(heartbeat: Heartbeat) -> Generator[list[Problem], None, None]:
            yield watch.changed_by_reading()

        with (
            contextlib.suppress(ChildFailed),
            ForkedGenerator(work, _SECOND_READ_PATIENCE_SECONDS) as child,
        ):
            return next(child)
        return []

    def _collate(self, read: TrialRead, good: list[tuple[Any, Any]]) -> None:
        """Batch the samples, with good ones in place of the bad, so that the model sees them."""
        source = self.source
        for retry in (False, True):
            filled = list(itertools.islice(itertools.cycle(good), read.count))
            keys, samples = [key for key, _ in filled], [sample for _, sample in filled]
            layouts = [layout_of(sample) for sample in samples]
            try:
                batch, error = source.collate(list(samples)), None
                self._try_other_orders(samples, layouts)
            except Exception as caught:
                batch, error = None, caught
            if batch is not None:
                break
            if retry:
                return
            self._fail(
                read, ReadFailure("none" if error is None else "collate", error, keys, samples)
            )
            bad = {problem.index for problem in read.problems}
            good = [(key, sample) for key, sample in good if index_of(key) not in bad]
            if not good or None in bad:
                return
        read.batch = mapped(plain, batch)
        order = row_order(source, self._order, samples, batch)
        if source.batched and order is not None:
            read.keys = [keys[place] if place >= 0 else None for place in order]
        if source.batched and source.collate_fn is None:
            same: dict[Layout, Layout] = {}  # one object for equal layouts pickles once
            read.layouts = [same.setdefault(layout, layout) for layout in layouts]
        elif not source.batched and not source.yields_batches:
            read.keys = keys

    def _try_other_orders(self, samples: list[Any], layouts: list[Layout]) -> None:
        """Default collation goes by the first sample, and after a shuffle any may be first."""
        if self.source.collate_fn is None and self.source.batched:
            unlike = dict(zip(layouts, samples, strict=True))
            if len(unlike) > 1 and getattr(plan.grid_of(self.source), "shuffle", False):
                for sample in unlike.values():
                    self.source.collate([sample, *unlike.values()])

    def _fail(self, read: TrialRead, failure: ReadFailure) -> None:
        error = failure.error
        if isolation.is_artefact(error) or (not self.forked and "read-only" in str(error)):
            raise isolation.CannotIsolate(
                "it uses something that only the training process may use"
            )
        problems = self.explainer.explain(failure)
        if error is not None:
            error = portable(error)
        read.problems += [dataclasses.replace(problem, error=error) for problem in problems]


@dataclasses.dataclass
class Opaque:
    """Stands for an object that cannot leave the reader."""

    kind: Kind


def plain(value: Any) -> Any:
    value = to_numpy(value)
    if isinstance(value, (np.ndarray, str, bytes, int, float)):
        return value
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return Opaque(kind_of(value))
    return value
