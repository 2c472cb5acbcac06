"""Run a judgement where it can leave no trace, and bring back the result."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import io
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge.feed import Feed
from hapi_probe.bridge.state import untouched
from hapi_probe.preflight import apart, isolation, silent
from hapi_probe.preflight.apart import Apart, Lost, Pulse
from hapi_probe.preflight.judge import Judge, Verdict, not_tried, start_reader
from hapi_probe.preflight.problem import Problem
from hapi_probe.preflight.reader import Job, Read
from hapi_probe.preflight.retell import Retelling
from hapi_probe.preflight.specs import against_specs
from hapi_probe.preflight.trial import Batch, OutOfRange, Trial

_PATIENCE_SECONDS = 10.0

Work = Callable[[Pulse, bool], Generator[Any, None, None]]


@contextlib.contextmanager
def _aside(work: Work, feed: Feed | None) -> Iterator[Iterator[Any]]:
    """A network on the CPU runs in a fork. On a device it runs here, and is then put back."""
    if feed is not None and feed.runs and feed.on_the_cpu and apart.can_fork():
        with Apart(lambda pulse: work(pulse, True), _PATIENCE_SECONDS) as child:
            yield child
    else:
        with untouched(), contextlib.closing(work(Pulse(), False)) as items:
            yield items


def examine(
    job: Job,
    feed: Feed | None,
    good: Batch | None,
    deadline: float,
    progress: Callable[[int], None] = lambda checked: None,
) -> Verdict:
    if (part := isolation.live_part(job.source)) is not None:
        return Verdict(notes=[not_tried(job.split, f"it reads through a {part}")])

    def work(pulse: Pulse, forked: bool) -> Generator[Any, None, None]:
        return Judge(job, feed, good, deadline, pulse).run(forked=forked)

    try:
        with _aside(work, feed) as items:
            while not isinstance(verdict := next(items), Verdict):
                progress(verdict)
    except Lost as lost:
        if feed is None:
            return Verdict(notes=[not_tried(job.split, str(lost))])
        verdict = examine(job, None, None, deadline, progress)
        verdict.notes.append(f"The model was not tried on the {job.split} data: {lost}.")
    if verdict.checked and not verdict.readable and _reads_only_here(job, verdict):
        return Verdict(notes=[not_tried(job.split, "only this process can read it")])
    return verdict


def _reads_only_here(job: Job, verdict: Verdict) -> bool:
    """No sample could be read in a fork. Before the run is refused, one is read where it runs."""
    error = verdict.problems.error(job.split, None)
    source = job.source
    if source.workers or source.stream or error is None or error.index is None:
        return False
    done = threading.Event()

    def read() -> None:
        with contextlib.suppress(BaseException):
            copy.copy(source.dataset)[error.index]
            done.set()

    crashes = error.__cause__ is None
    thread = threading.Thread(target=read, daemon=True)
    if not crashes:
        with untouched(), contextlib.redirect_stdout(io.StringIO()):  # Compose prints its failure
            thread.start()
            thread.join(_PATIENCE_SECONDS)
    return done.is_set()


def blame(
    job: Job, feed: Feed, error: Exception, batch: Batch, before: Batch | None, good: Batch | None
) -> list[Problem]:
    """Why a step failed on `batch`, if it is the data. `before` is the step before's batch."""
    if feed.specs is not None:
        return against_specs(feed, job.explainer(), batch)

    def work(pulse: Pulse, forked: bool) -> Generator[list[Problem], None, None]:
        with Trial(feed, job.split, forked=forked, beat=pulse.beat).running() as trial:
            result = trial.run(batch)
            same = type(result.error) is type(error) or isinstance(result.error, OutOfRange)
            if not same or (before is not None and trial.run(before).error is not None):
                problems = []
            else:
                read = _read_again(job, batch, pulse)
                retelling = Retelling(trial, job.explainer(), batch, result, before or good, read)
                problems = retelling.problems()
        yield problems

    return _first(work, feed)


def _read_again(job: Job, batch: Batch, pulse: Pulse) -> Read:
    """The batch's samples as they were before collation, which may have changed their dtype."""
    source = job.source
    plain = source.batched and not source.stream and source.collate_fn is None
    if plain and batch.keys is not None and isolation.live_part(source) is None:
        again = dataclasses.replace(job, only=[batch.keys])
        with contextlib.suppress(Lost), start_reader(again, 0, 1, pulse.beat) as reader:
            return next(reader, Read())
    return Read()


def spoilers(job: Job, feed: Feed, batch: Batch) -> list[Problem]:
    """The samples whose NaN or infinity made a step's loss non-finite."""

    def work(pulse: Pulse, forked: bool) -> Generator[list[Problem], None, None]:
        trial = Trial(feed, job.split, forked=forked, beat=pulse.beat)
        with trial.running(), _finite_weights(feed.network):
            spoilt = not trial.run(batch, gradients=True).finite
            problems = silent.spoilers(trial, job.explainer(), batch) if spoilt else []
        yield [problem for problem in problems if problem.path is not None]

    return _first(work, feed)


@contextlib.contextmanager
def _finite_weights(network: Any) -> Iterator[None]:
    """Stand-ins for the weights that the step has spoilt, with which every batch would fail."""
    spoilt = [(p, p.numpy()) for p in network.parameters() if not paddle.isfinite(p).all()]
    spoilt = [(p, values) for p, values in spoilt if values.dtype.kind == "f"]
    rng = np.random.default_rng(0)
    try:
        for parameter, values in spoilt:
            stand_in = rng.uniform(0.1, 1, values.shape) / max(1, values.size) ** 0.5
            parameter.set_value(stand_in.astype(values.dtype))
        yield
    finally:
        for parameter, values in spoilt:
            parameter.set_value(values)


def _first(work: Work, feed: Feed) -> list[Problem]:
    # After an error on a device, nothing more may run there; the original error then stands.
    with contextlib.suppress(Exception), _aside(work, feed) as items:
        return next(items) if feed.runs else []
    return []
