"""Take a split's batches from its readers, and put each before the model and the rules."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any

from hapi_probe import text
from hapi_probe.bridge.feed import ModelInputs
from hapi_probe.bridge.loader.source import Source, portable
from hapi_probe.datacheck.explain.model_errors import ModelErrorExplainer
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.explain.specs import against_specs
from hapi_probe.datacheck.model_trial import Batch, ModelTrial, TrialResult
from hapi_probe.datacheck.problem import Problem, Problems, cause_of, format_error
from hapi_probe.datacheck.reader import CheckRequest, Reader, TrialRead
from hapi_probe.datacheck.report import Fields
from hapi_probe.datacheck.rules import aliasing, loss, scaling
from hapi_probe.datacheck.seen import SeenBatches
from hapi_probe.sandbox import isolation, process
from hapi_probe.sandbox.process import ChildFailed, ForkedGenerator, Heartbeat

SMALL_DATASET = 512
# A quick check reads a split of up to the first size whole, and samples a larger one.
_QUICK_SAMPLES, _SAMPLES_OF_LARGE = 2048, 1024
_QUICK_READERS = 2
_GRACE_SECONDS = 0.4
_QUICK_PATIENCE_SECONDS, _FULL_PATIENCE_SECONDS = 5.0, 15.0
_STREAM_SAMPLES, _STREAM_BATCHES = 100_000, 5_000  # a stream need not end
_ALL_BAD_SAMPLES = 2048
_UNEXPLAINED_BATCHES = 3
_PROGRESS_SECONDS = 0.1


@dataclasses.dataclass
class CheckResult:
    """What came of judging one split."""

    problems: Problems = dataclasses.field(default_factory=Problems)
    fields: Fields = dataclasses.field(default_factory=Fields)
    scales: scaling.Scales = dataclasses.field(default_factory=scaling.Scales)
    checked: int = 0
    readable: int = 0
    batches: int = 0
    finished: bool = False  # the readers reached the end of their pass
    good: Batch | None = None  # a batch that the model took
    notes: list[str] = dataclasses.field(default_factory=list)


def start_reader(
    request: CheckRequest, number: int, readers: int, waiting: Any = lambda: None
) -> ForkedGenerator:
    source = request.source
    fork = process.can_fork() and not isolation.holds_device_tensors(source)
    if not fork:
        try:
            request = dataclasses.replace(request, source=isolation.copied(source))
        except isolation.CannotIsolate as why:
            raise ChildFailed(str(why)) from None
    return ForkedGenerator(
        lambda heartbeat: Reader(request, number, readers, fork, heartbeat).reads(),
        patience=_QUICK_PATIENCE_SECONDS if request.quick else _FULL_PATIENCE_SECONDS,
        threaded=not source.workers and not source.yields_batches,
        fork=fork,
        waiting=waiting,
    )


class SplitChecker:
    """Judges one split, until `deadline` if it is a quick check."""

    def __init__(
        self,
        request: CheckRequest,
        feed: ModelInputs | None,
        good: Batch | None,
        deadline: float,
        heartbeat: Heartbeat,
    ) -> None:
        self.request, self.feed, self.deadline, self.heartbeat = request, feed, deadline, heartbeat
        self.explainer = request.explainer()
        self.outcome = CheckResult()
        self.trial: ModelTrial | None = None
        self._good = good
        self._seconds, self._model_seconds = deadline - time.monotonic(), 0.0
        self._repeats = aliasing.Repeats(request.source)
        self._samples_only = request.quick and (size_of(request.source) or 0) > _QUICK_SAMPLES
        self._seen = SeenBatches()
        self._told: set[str] = set()
        self._unexplained: list[tuple[Batch, TrialResult, TrialRead]] = []

    def run(self, *, forked: bool) -> Generator[int | CheckResult, None, None]:
        """The number of samples checked, now and then, and last the outcome."""
        outcome, reported = self.outcome, time.monotonic()
        with contextlib.ExitStack() as stack:
            if self.feed is not None and self.feed.runs:
                trial = ModelTrial(
                    self.feed, self.request.split, forked=forked, beat=self.heartbeat.beat
                )
                self.trial = stack.enter_context(trial.running())
            began = time.monotonic()
            try:
                for read in stack.enter_context(contextlib.closing(self._reads())):
                    self._judge(read)
                    now = time.monotonic()
                    if self._enough(now, now - began):
                        break
                    began = now
                    if now - reported > _PROGRESS_SECONDS:
                        reported = now
                        yield outcome.checked
            except ChildFailed as lost:
                outcome.notes.append(not_tried(self.request.split, str(lost), outcome.checked))
        if self._unexplained:
            error = self._unexplained[0][1].error
            assert error is not None
            outcome.notes.append(f"The model fails, not because of the data: {format_error(error)}")
        outcome.scales.normalize = scaling.normalization(self.request.source.dataset)
        outcome.problems.extend(scaling.own_scaling(outcome.scales))
        yield outcome

    def _enough(self, now: float, last_batch_seconds: float) -> bool:
        outcome, request = self.outcome, self.request
        if request.only is not None:
            return False
        if request.quick:
            wanted = _SAMPLES_OF_LARGE if self._samples_only else _QUICK_SAMPLES
            plenty = outcome.checked >= wanted and outcome.batches >= 4
            return (
                bool(outcome.problems.bad) or plenty or self._out_of_time(now, last_batch_seconds)
            )
        endless = outcome.checked >= _STREAM_SAMPLES or outcome.batches >= _STREAM_BATCHES
        if (
            request.source.stream and endless
        ) or outcome.problems.bad >= outcome.checked >= _ALL_BAD_SAMPLES:
            outcome.notes.append(f"The check stopped after {outcome.checked:,} samples.")
            return True
        return False

    def _out_of_time(self, now: float, last_batch_seconds: float) -> bool:
        """The first batch is free. A model too slow for another makes way for more reading."""
        reading, modelling = last_batch_seconds - self._model_seconds, self._model_seconds
        self._model_seconds = 0.0
        if self.outcome.batches == 1:
            self.deadline = max(self.deadline, now + 0.6 * self._seconds)
            reading /= 2  # it paid for the fork, and for imports
        if self.trial is not None and modelling > self._seconds and now + reading < self.deadline:
            self.trial, modelling = None, 0.0
            tried = text.counted(self.outcome.checked, "sample")
            self.outcome.notes.append(f"The model was tried on only {tried}.")
        last = reading + modelling * (self.outcome.batches > 1)
        return now + last > self.deadline and not self._nearly_done(now, last)

    def _nearly_done(self, now: float, batch_seconds: float) -> bool:
        """A small dataset is covered whole on a busy machine too."""
        size, outcome = size_of(self.request.source), self.outcome
        if size is None or size > SMALL_DATASET or not outcome.checked:
            return False
        batches_left = (size - outcome.checked) * outcome.batches / outcome.checked
        return now + batches_left * batch_seconds < self.deadline + _GRACE_SECONDS

    def _reads(self) -> Generator[TrialRead, None, None]:
        request, source = self.request, self.request.source
        if source.yields_batches:  # each rank has made its own list of batches
            request = dataclasses.replace(request, ranks=None)
        count = max(1, source.workers if process.can_fork() else 1)
        if request.quick and not source.stream:
            count = min(count, _QUICK_READERS)
        with contextlib.ExitStack() as stack:

            @functools.cache
            def reader(number: int) -> ForkedGenerator:
                return stack.enter_context(
                    start_reader(request, number, count, self.heartbeat.beat)
                )

            turns, answers = collections.deque(range(count)), [0] * count
            for number in turns if not request.quick else ():
                reader(number).ask()
            while turns:
                number = turns.popleft()
                try:
                    read = next(reader(number))
                except StopIteration:
                    continue
                except ChildFailed as lost:
                    yield self._death(lost, number, count, answers[number])
                    return
                if not request.quick:
                    reader(number).ask()
                turns.append(number)
                answers[number] += 1
                read.problems += self._repeats.add(number, read.marks)
                yield read
            self.outcome.finished = True

    def _death(self, lost: ChildFailed, number: int, readers: int, answers: int) -> TrialRead:
        """A crash counts if the same sample causes it again, and is not the fork's doing."""
        source = self.request.source
        if lost.exit_code is None:
            raise lost
        if lost.index is None or source.stream:
            if not source.workers or self._lives(self.request, number, readers, answers + 1):
                raise lost
            return TrialRead(
                1, problems=[death(self.explainer, lost.index, lost.exit_code, number)]
            )
        if self._survives(lost.index):
            raise lost
        others = {0, len(source.dataset) - 1} - {lost.index}
        if not (source.workers or self.outcome.readable or any(map(self._survives, others))):
            raise lost
        return TrialRead(1, problems=[death(self.explainer, lost.index, lost.exit_code, None)])

    def _survives(self, index: int) -> bool:
        return self._lives(dataclasses.replace(self.request, only=[[index]]), 0, 1, 1)

    def _lives(self, request: CheckRequest, number: int, readers: int, batches: int) -> bool:
        try:
            with start_reader(request, number, readers, self.heartbeat.beat) as reader:
                collections.deque(itertools.islice(reader, batches), maxlen=0)
        except ChildFailed as lost:
            return lost.exit_code is None
        return True

    def _judge(self, read: TrialRead) -> None:
        outcome, source = self.outcome, self.request.source
        self.heartbeat.beat()
        outcome.batches += 1
        outcome.readable += read.readable
        outcome.problems.extend(read.problems)
        if read.batch is None:
            outcome.checked += read.count
            return
        batch = Batch.of(read.batch, 1 if self.feed is None else self.feed.inputs, read.keys)
        outcome.checked += batch.rows if source.yields_batches else read.count
        outcome.fields.add(read)
        if source.overrides_iter:
            return
        outcome.scales.add(batch)
        if self.trial is not None:
            if not self._is_worth_trying(batch):
                return
            began = time.monotonic()
            outcome.problems.extend(self._try(self.trial, batch, read))
            self._model_seconds = time.monotonic() - began
        elif self.feed is not None and self.feed.specs is not None:
            outcome.problems.extend(against_specs(self.feed, self.explainer, batch))

    def _is_worth_trying(self, batch: Batch) -> bool:
        """Where a quick check can only sample, time is better spent on reading than on repeats."""
        if not self._samples_only or self.outcome.good is None or self.request.only is not None:
            return True
        return self._seen.is_new(batch)

    def _try(self, trial: ModelTrial, batch: Batch, read: TrialRead) -> Iterator[Problem]:
        result = trial.run(batch, gradients=loss.has_nonfinite(batch))
        if result.error is not None:
            yield from self._explain(trial, batch, result, read)
            return
        if not result.finite:
            yield from loss.find_nonfinite_samples(trial, self.explainer, batch)
        if self.outcome.good is None:
            self.outcome.good = self._good = batch
            yield from loss.broadcast_target(trial, batch, result)
            # Now there is a batch to compare them with.
            earlier, self._unexplained = self._unexplained, []
            for failed in earlier:
                yield from self._explain(trial, *failed)

    def _explain(
        self, trial: ModelTrial, batch: Batch, result: TrialResult, read: TrialRead
    ) -> list[Problem]:
        assert result.error is not None
        cause = cause_of(result.error)
        if cause in self._told and self.outcome.good is None:
            self.outcome.problems.bad += read.count
            return []
        explainer = ModelErrorExplainer(trial, self.explainer, batch, result, self._good, read)
        met = any(cause == cause_of(its.error or result.error) for _, its, _ in self._unexplained)
        problems = [] if met else explainer.problems()
        if not problems:
            self._unexplained.append((batch, result, read))
            if len(self._unexplained) >= _UNEXPLAINED_BATCHES:
                self.trial = None  # training will raise the model's own error
        elif explainer.whole_batch:
            self._told.add(cause)
            self.outcome.problems.bad += read.count
        error = portable(result.error)
        return [dataclasses.replace(problem, error=error) for problem in problems]


def size_of(source: Source) -> int | None:
    try:
        return None if source.stream or source.yields_batches else len(source.dataset)
    except Exception:
        return None


def not_tried(split: str, why: str, checked: int = 0) -> str:
    what = f"The rest of the {split} data" if checked else f"The {split} data"
    return f"{what} was not tried beforehand: {why}."


def death(
    explainer: ReadErrorExplainer, index: int | None, exit_code: int, worker: int | None
) -> Problem:
    who = "the process" if worker is None else f"worker {worker}"
    how = process.how_it_died(exit_code)
    lines = ["Fix: read it alone, in a script of its own, to see the crash; or leave it out."]
    if index is None:
        lines = ["Fix: try num_workers=0 to see the crash."]
    if exit_code in (-9, -7):
        lines.insert(0, "The system does that when memory, or /dev/shm, runs out.")
    if index is None:
        return Problem(f"could not be loaded: {who} {how}.", lines, cause="death")
    return explainer.about(index, f"was being read when {who} {how}.", lines=lines, cause="death")


def empty_epoch(source: Source, split: str, *, again: bool = False) -> Problem:
    """An error where nothing would ever be trained, and otherwise a warning."""
    size, rows = None, getattr(source.sampler, "batch_size", None)
    with contextlib.suppress(Exception):
        size = len(source.dataset)
    drops = source.drop_last or getattr(source.sampler, "drop_last", False)
    if again:
        line = "It gave batches before. Fix: make __iter__ start afresh; a generator is used up."
    elif drops and size and rows:
        line = f"With drop_last=True, {text.counted(size, 'sample')} never fill a batch of {rows}."
        line += " Fix: use a smaller batch_size, or drop_last=False."
    elif size == 0:
        line = "It is empty: its __len__ is 0. Fix: check the path and the filter that fill it."
    elif drops and rows:
        line = f"With drop_last=True, fewer than {rows} samples make no batch."
    else:
        line = f"The {'stream' if source.stream else 'sampler'} is empty, or was used up before."
    code = None if split == "train" and not again else "empty-epoch"
    what = "gives no batch, so the epoch is empty."
    return Problem(what, line.replace(" Fix:", "\nFix:").splitlines(), code=code)
