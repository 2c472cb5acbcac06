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
from hapi_probe.bridge.feed import Feed
from hapi_probe.bridge.loader_fetch import Source, portable
from hapi_probe.preflight import aliasing, apart, isolation, scale, silent
from hapi_probe.preflight.apart import Apart, Lost, Pulse
from hapi_probe.preflight.explain import Explainer
from hapi_probe.preflight.novelty import Novelty
from hapi_probe.preflight.problem import Problem, Problems, cause_of, told
from hapi_probe.preflight.reader import Job, Read, Reader
from hapi_probe.preflight.report import Fields
from hapi_probe.preflight.retell import Retelling
from hapi_probe.preflight.specs import against_specs
from hapi_probe.preflight.trial import Batch, Result, Trial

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
class Verdict:
    """What came of judging one split."""

    problems: Problems = dataclasses.field(default_factory=Problems)
    fields: Fields = dataclasses.field(default_factory=Fields)
    scales: scale.Scales = dataclasses.field(default_factory=scale.Scales)
    checked: int = 0
    readable: int = 0
    batches: int = 0
    finished: bool = False  # the readers reached the end of their pass
    good: Batch | None = None  # a batch that the model took
    notes: list[str] = dataclasses.field(default_factory=list)


def start_reader(job: Job, number: int, readers: int, waiting: Any = lambda: None) -> Apart:
    source = job.source
    fork = apart.can_fork() and not isolation.holds_device_tensors(source)
    if not fork:
        try:
            job = dataclasses.replace(job, source=isolation.copied(source))
        except isolation.Untriable as why:
            raise Lost(str(why)) from None
    return Apart(
        lambda pulse: Reader(job, number, readers, fork, pulse).reads(),
        patience=_QUICK_PATIENCE_SECONDS if job.quick else _FULL_PATIENCE_SECONDS,
        threaded=not source.workers and not source.ready,
        fork=fork,
        waiting=waiting,
    )


class Judge:
    """Judges one split, until `deadline` if it is a quick check."""

    def __init__(
        self, job: Job, feed: Feed | None, good: Batch | None, deadline: float, pulse: Pulse
    ) -> None:
        self.job, self.feed, self.deadline, self.pulse = job, feed, deadline, pulse
        self.explainer = job.explainer()
        self.verdict = Verdict()
        self.trial: Trial | None = None
        self._good = good
        self._seconds, self._model_seconds = deadline - time.monotonic(), 0.0
        self._repeats = aliasing.Repeats(job.source)
        self._samples_only = job.quick and (size_of(job.source) or 0) > _QUICK_SAMPLES
        self._novelty = Novelty()
        self._told: set[str] = set()
        self._unexplained: list[tuple[Batch, Result, Read]] = []

    def run(self, *, forked: bool) -> Generator[int | Verdict, None, None]:
        """The number of samples checked, now and then, and last the verdict."""
        verdict, reported = self.verdict, time.monotonic()
        with contextlib.ExitStack() as stack:
            if self.feed is not None and self.feed.runs:
                trial = Trial(self.feed, self.job.split, forked=forked, beat=self.pulse.beat)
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
                        yield verdict.checked
            except Lost as lost:
                verdict.notes.append(not_tried(self.job.split, str(lost), verdict.checked))
        if self._unexplained:
            error = self._unexplained[0][1].error
            assert error is not None
            verdict.notes.append(f"The model fails, not because of the data: {told(error)}")
        verdict.scales.normalize = scale.normalization(self.job.source.dataset)
        verdict.problems.extend(scale.own_scaling(verdict.scales))
        yield verdict

    def _enough(self, now: float, last_batch_seconds: float) -> bool:
        verdict, job = self.verdict, self.job
        if job.only is not None:
            return False
        if job.quick:
            wanted = _SAMPLES_OF_LARGE if self._samples_only else _QUICK_SAMPLES
            plenty = verdict.checked >= wanted and verdict.batches >= 4
            return (
                bool(verdict.problems.bad) or plenty or self._out_of_time(now, last_batch_seconds)
            )
        endless = verdict.checked >= _STREAM_SAMPLES or verdict.batches >= _STREAM_BATCHES
        if (
            job.source.stream and endless
        ) or verdict.problems.bad >= verdict.checked >= _ALL_BAD_SAMPLES:
            verdict.notes.append(f"The check stopped after {verdict.checked:,} samples.")
            return True
        return False

    def _out_of_time(self, now: float, last_batch_seconds: float) -> bool:
        """The first batch is free. A model too slow for another makes way for more reading."""
        reading, modelling = last_batch_seconds - self._model_seconds, self._model_seconds
        self._model_seconds = 0.0
        if self.verdict.batches == 1:
            self.deadline = max(self.deadline, now + 0.6 * self._seconds)
            reading /= 2  # it paid for the fork, and for imports
        if self.trial is not None and modelling > self._seconds and now + reading < self.deadline:
            self.trial, modelling = None, 0.0
            tried = text.counted(self.verdict.checked, "sample")
            self.verdict.notes.append(f"The model was tried on only {tried}.")
        last = reading + modelling * (self.verdict.batches > 1)
        return now + last > self.deadline and not self._nearly_done(now, last)

    def _nearly_done(self, now: float, batch_seconds: float) -> bool:
        """A small dataset is covered whole on a busy machine too."""
        size, verdict = size_of(self.job.source), self.verdict
        if size is None or size > SMALL_DATASET or not verdict.checked:
            return False
        batches_left = (size - verdict.checked) * verdict.batches / verdict.checked
        return now + batches_left * batch_seconds < self.deadline + _GRACE_SECONDS

    def _reads(self) -> Generator[Read, None, None]:
        job, source = self.job, self.job.source
        if source.ready:  # each rank has made its own list of batches
            job = dataclasses.replace(job, ranks=None)
        count = max(1, source.workers if apart.can_fork() else 1)
        if job.quick and not source.stream:
            count = min(count, _QUICK_READERS)
        with contextlib.ExitStack() as stack:

            @functools.cache
            def reader(number: int) -> Apart:
                return stack.enter_context(start_reader(job, number, count, self.pulse.beat))

            turns, answers = collections.deque(range(count)), [0] * count
            for number in turns if not job.quick else ():
                reader(number).ask()
            while turns:
                number = turns.popleft()
                try:
                    read = next(reader(number))
                except StopIteration:
                    continue
                except Lost as lost:
                    yield self._death(lost, number, count, answers[number])
                    return
                if not job.quick:
                    reader(number).ask()
                turns.append(number)
                answers[number] += 1
                read.problems += self._repeats.add(number, read.marks)
                yield read
            self.verdict.finished = True

    def _death(self, lost: Lost, number: int, readers: int, answers: int) -> Read:
        """A crash counts if the same sample causes it again, and is not the fork's doing."""
        source = self.job.source
        if lost.exit_code is None:
            raise lost
        if lost.index is None or source.stream:
            if not source.workers or self._lives(self.job, number, readers, answers + 1):
                raise lost
            return Read(1, problems=[death(self.explainer, lost.index, lost.exit_code, number)])
        if self._survives(lost.index):
            raise lost
        others = {0, len(source.dataset) - 1} - {lost.index}
        if not (source.workers or self.verdict.readable or any(map(self._survives, others))):
            raise lost
        return Read(1, problems=[death(self.explainer, lost.index, lost.exit_code, None)])

    def _survives(self, index: int) -> bool:
        return self._lives(dataclasses.replace(self.job, only=[[index]]), 0, 1, 1)

    def _lives(self, job: Job, number: int, readers: int, batches: int) -> bool:
        try:
            with start_reader(job, number, readers, self.pulse.beat) as reader:
                collections.deque(itertools.islice(reader, batches), maxlen=0)
        except Lost as lost:
            return lost.exit_code is None
        return True

    def _judge(self, read: Read) -> None:
        verdict, source = self.verdict, self.job.source
        self.pulse.beat()
        verdict.batches += 1
        verdict.readable += read.readable
        verdict.problems.extend(read.problems)
        if read.batch is None:
            verdict.checked += read.count
            return
        batch = Batch.of(read.batch, 1 if self.feed is None else self.feed.inputs, read.keys)
        verdict.checked += batch.rows if source.ready else read.count
        verdict.fields.add(read)
        if source.reworked:
            return
        verdict.scales.add(batch)
        if self.trial is not None:
            if not self._is_worth_trying(batch):
                return
            began = time.monotonic()
            verdict.problems.extend(self._try(self.trial, batch, read))
            self._model_seconds = time.monotonic() - began
        elif self.feed is not None and self.feed.specs is not None:
            verdict.problems.extend(against_specs(self.feed, self.explainer, batch))

    def _is_worth_trying(self, batch: Batch) -> bool:
        """Where a quick check can only sample, time is better spent on reading than on repeats."""
        if not self._samples_only or self.verdict.good is None or self.job.only is not None:
            return True
        return self._novelty.is_new(batch)

    def _try(self, trial: Trial, batch: Batch, read: Read) -> Iterator[Problem]:
        result = trial.run(batch, gradients=silent.has_nonfinite(batch))
        if result.error is not None:
            yield from self._retell(trial, batch, result, read)
            return
        if not result.finite:
            yield from silent.spoilers(trial, self.explainer, batch)
        if self.verdict.good is None:
            self.verdict.good = self._good = batch
            yield from silent.broadcast_target(trial, batch, result)
            # Now there is a batch to compare them with.
            earlier, self._unexplained = self._unexplained, []
            for failed in earlier:
                yield from self._retell(trial, *failed)

    def _retell(self, trial: Trial, batch: Batch, result: Result, read: Read) -> list[Problem]:
        assert result.error is not None
        cause = cause_of(result.error)
        if cause in self._told and self.verdict.good is None:
            self.verdict.problems.bad += read.count
            return []
        retelling = Retelling(trial, self.explainer, batch, result, self._good, read)
        met = any(cause == cause_of(its.error or result.error) for _, its, _ in self._unexplained)
        problems = [] if met else retelling.problems()
        if not problems:
            self._unexplained.append((batch, result, read))
            if len(self._unexplained) >= _UNEXPLAINED_BATCHES:
                self.trial = None  # training will raise the model's own error
        elif retelling.whole_batch:
            self._told.add(cause)
            self.verdict.problems.bad += read.count
        error = portable(result.error)
        return [dataclasses.replace(problem, error=error) for problem in problems]


def size_of(source: Source) -> int | None:
    try:
        return None if source.stream or source.ready else len(source.dataset)
    except Exception:
        return None


def not_tried(split: str, why: str, checked: int = 0) -> str:
    what = f"The rest of the {split} data" if checked else f"The {split} data"
    return f"{what} was not tried beforehand: {why}."


def death(explainer: Explainer, index: int | None, exit_code: int, worker: int | None) -> Problem:
    who = "the process" if worker is None else f"worker {worker}"
    how = apart.how_it_died(exit_code)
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
