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

from hapi_probe.bridge.feed import ModelInputs
from hapi_probe.bridge.state import untouched
from hapi_probe.datacheck.checker import CheckResult, SplitChecker, not_tried, start_reader
from hapi_probe.datacheck.explain.model_errors import ModelErrorExplainer
from hapi_probe.datacheck.explain.specs import against_specs
from hapi_probe.datacheck.model_trial import Batch, ModelTrial, OutOfRange
from hapi_probe.datacheck.problem import Problem
from hapi_probe.datacheck.reader import CheckRequest, TrialRead
from hapi_probe.datacheck.rules import loss
from hapi_probe.sandbox import isolation, process
from hapi_probe.sandbox.process import ChildFailed, ForkedGenerator, Heartbeat

_PATIENCE_SECONDS = 10.0

Work = Callable[[Heartbeat, bool], Generator[Any, None, None]]


@contextlib.contextmanager
def _aside(work: Work, feed: ModelInputs | None) -> Iterator[Iterator[Any]]:
    """A network on the CPU runs in a fork. On a device it runs here, and is then put back."""
    if feed is not None and feed.runs and feed.on_the_cpu and process.can_fork():
        with ForkedGenerator(lambda heartbeat: work(heartbeat, True), _PATIENCE_SECONDS) as child:
            yield child
    else:
        with untouched(), contextlib.closing(work(Heartbeat(), False)) as items:
            yield items


def check_split(
    request: CheckRequest,
    feed: ModelInputs | None,
    good: Batch | None,
    deadline: float,
    progress: Callable[[int], None] = lambda checked: None,
) -> CheckResult:
    if (part := isolation.find_live_resource(request.source)) is not None:
        return CheckResult(notes=[not_tried(request.split, f"it reads through a {part}")])

    def work(heartbeat: Heartbeat, forked: bool) -> Generator[Any, None, None]:
        return SplitChecker(request, feed, good, deadline, heartbeat).run(forked=forked)

    try:
        with _aside(work, feed) as items:
            while not isinstance(outcome := next(items), CheckResult):
                progress(outcome)
    except ChildFailed as lost:
        if feed is None:
            return CheckResult(notes=[not_tried(request.split, str(lost))])
        outcome = check_split(request, None, None, deadline, progress)
        outcome.notes.append(f"The model was not tried on the {request.split} data: {lost}.")
    if outcome.checked and not outcome.readable and _reads_only_here(request, outcome):
        return CheckResult(notes=[not_tried(request.split, "only this process can read it")])
    return outcome


def _reads_only_here(request: CheckRequest, outcome: CheckResult) -> bool:
    """No sample could be read in a fork. Before the run is refused, one is read where it runs."""
    error = outcome.problems.error(request.split, None)
    source = request.source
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
    request: CheckRequest,
    feed: ModelInputs,
    error: Exception,
    batch: Batch,
    before: Batch | None,
    good: Batch | None,
) -> list[Problem]:
    """Why a step failed on `batch`, if it is the data. `before` is the step before's batch."""
    if feed.specs is not None:
        return against_specs(feed, request.explainer(), batch)

    def work(heartbeat: Heartbeat, forked: bool) -> Generator[list[Problem], None, None]:
        with ModelTrial(feed, request.split, forked=forked, beat=heartbeat.beat).running() as trial:
            result = trial.run(batch)
            same = type(result.error) is type(error) or isinstance(result.error, OutOfRange)
            if not same or (before is not None and trial.run(before).error is not None):
                problems = []
            else:
                read = _read_again(request, batch, heartbeat)
                explainer = ModelErrorExplainer(
                    trial, request.explainer(), batch, result, before or good, read
                )
                problems = explainer.problems()
        yield problems

    return _first(work, feed)


def _read_again(request: CheckRequest, batch: Batch, heartbeat: Heartbeat) -> TrialRead:
    """The batch's samples as they were before collation, which may have changed their dtype."""
    source = request.source
    plain = source.batched and not source.stream and source.collate_fn is None
    if plain and batch.keys is not None and isolation.find_live_resource(source) is None:
        again = dataclasses.replace(request, only=[batch.keys])
        with contextlib.suppress(ChildFailed), start_reader(again, 0, 1, heartbeat.beat) as reader:
            return next(reader, TrialRead())
    return TrialRead()


def find_nonfinite_samples(request: CheckRequest, feed: ModelInputs, batch: Batch) -> list[Problem]:
    """The samples whose NaN or infinity made a step's loss non-finite."""

    def work(heartbeat: Heartbeat, forked: bool) -> Generator[list[Problem], None, None]:
        trial = ModelTrial(feed, request.split, forked=forked, beat=heartbeat.beat)
        with trial.running(), _finite_weights(feed.network):
            spoilt = not trial.run(batch, gradients=True).finite
            problems = (
                loss.find_nonfinite_samples(trial, request.explainer(), batch) if spoilt else []
            )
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


def _first(work: Work, feed: ModelInputs) -> list[Problem]:
    # After an error on a device, nothing more may run there; the original error then stands.
    with contextlib.suppress(Exception), _aside(work, feed) as items:
        return next(items) if feed.runs else []
    return []
