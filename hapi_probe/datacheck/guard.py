"""Check loaders before the first step, watch them during training, and explain failed steps."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import paddle

from hapi_probe.bridge import gradients
from hapi_probe.bridge.hapi import ModelInputs
from hapi_probe.bridge.static import ir
from hapi_probe.common import text
from hapi_probe.common.text import sentence
from hapi_probe.datacheck import check, checker, plan
from hapi_probe.datacheck.batch import Batch, plain
from hapi_probe.datacheck.checker import CheckResult
from hapi_probe.datacheck.explain import plain_step, static_programs
from hapi_probe.datacheck.monitor import LoaderMonitor, starts_with_an_array
from hapi_probe.datacheck.observe import loaders as passes
from hapi_probe.datacheck.observe import loss
from hapi_probe.datacheck.problem import Problem, Problems
from hapi_probe.datacheck.reader import CheckRequest
from hapi_probe.errors import (
    OUTSIDE_ERRORS,
    DataError,
    ProbeError,
    also_caught_as,
    best_effort,
    format_error,
)
from hapi_probe.loader.source import Source, WeakSource
from hapi_probe.loader.watched import WatchedLoader, unwatched
from hapi_probe.options import PATIENCE
from hapi_probe.record import Note
from hapi_probe.rerun.apart import RerunPermit
from hapi_probe.rerun.sandbox import process
from hapi_probe.rules.facts.data import EndedPass, TwoScales
from hapi_probe.rules.runner import RuleSet, Runner
from hapi_probe.step import LoadedBatch, Step, StepListener


class _KnownLoader(NamedTuple):
    """A loader that the guard has seen. The entry is removed when the loader is freed."""

    loader: weakref.ref[Any] | None
    source: WeakSource


class DataGuard(StepListener):
    """Checks the loaders of one call of `fit`, `evaluate` or `predict`, or of one loop.

    It raises DataError for errors, passes facts to the rules of `runner`, and passes notes to
    `on_note`. Set `names_nan` if no NaN detector is running: the guard then names the sample whose
    NaN made a step non-finite. With `knows_splits=False` a loader may never feed a step, so its
    data is not checked until `check_in_use` is called. Turn `compares_datasets` off if the loop may
    scale a batch itself.
    """

    def __init__(
        self,
        check: str | bool,
        model: paddle.Model | paddle.nn.Layer | None,
        runner: Runner,
        *,
        patience: float | None = PATIENCE,
        verbose: bool = True,
        ranks: tuple[int, int] | None = None,
        on_note: Callable[[Note], None] = lambda note: None,
        names_nan: bool = False,
        knows_splits: bool = True,
        is_hapis_loop: bool = False,
        compares_datasets: bool = True,
    ) -> None:
        self._compares_datasets = compares_datasets
        self._knows_splits, self.is_hapis_loop = knows_splits, is_hapis_loop
        self._check, self._model, self._verbose, self._ranks = check, model, verbose, ranks
        self._runner, self._on_note, self._names_nan = runner, on_note, names_nan
        self.checks, self.times_reading, self.patience = bool(check), verbose, patience
        self.training: LoaderMonitor | None = None  # the latest training loader's monitor
        # On a device, the NaN detector makes a step wait only if its batch is flagged non-finite.
        self.wants_nonfinite = names_nan or paddle.get_device() != "cpu"
        self.wants_extremes = bool(check) and paddle.get_device() != "cpu"
        self._rules: dict[str, RuleSet] = collections.defaultdict(lambda: RuleSet(runner))
        self._trained = CheckResult()
        # Keyed by `id(loader)`. Held weakly, as a script may make a DataLoader for each of many
        # files.
        self._known: dict[int, _KnownLoader] = {}
        self.rerun_permit = RerunPermit()
        self.slowest_parts: dict[str, tuple[str, float]] = {}
        self._watched: weakref.WeakSet[WatchedLoader] = weakref.WeakSet()
        self._has_bad_gradient = False

    def check_before(self, loaders: Mapping[str, Any]) -> None:
        """Check each loader in `{split: loader}` once, and raise DataError or warn of problems."""
        if not self._check:
            return
        deadline = checker.clock() + checker.QUICK_SECONDS
        splits = sorted(loaders, key=lambda split: split != "train")
        for done, split in enumerate(splits):
            monitor = self.monitor_of(unwatched(loaders[split]), split)
            if monitor.is_checked:
                continue
            request, now = monitor.request, checker.clock()
            small = (plan.size_of(request.source) or math.inf) <= checker.SMALL_DATASET
            seconds = (deadline - now) / (1 if small else len(splits) - done)
            request = dataclasses.replace(request, is_optional=request.quick)
            result = self.check_split(request, now + max(seconds, checker.LEAST_SECONDS))
            monitor.is_checked, monitor.read_ahead = True, result.read_ahead
            monitor.is_tried = bool(result.checked) and not request.source.overrides_iter
            for note in result.notes if self._verbose and self._check == "full" else ():
                text.SafeStream(sys.stderr).write(f"{text.printable(note)}\n")

    def check_split(
        self, request: CheckRequest, deadline: float, *, alone: bool = False
    ) -> CheckResult:
        """Check one split, report its problems and facts, and return the result.

        Pass `alone=True` if no training follows. Only then is an empty stream reported, since it
        could otherwise be filled before training reads it.
        """
        result = self._run_check(request, deadline)
        # Another rank may have the only batch.
        is_sure = (alone or not request.source.stream) and (request.quick or not self._rank)
        footer = "\n".join(result.notes + result.remarks)
        try:
            if result.finished and not result.batches and is_sure and not result.problems.bad:
                self.end_pass(passes.ended_pass(request.source, request.split, 0))
            self.report(result.problems, request.split, footer)
        except DataError as error:
            if request.raises:
                raise
            result.error = error
            self.observe(request.split, result.problems.facts)
        self._rules[request.split].check(*result.facts)
        return result

    def check_in_use(self, batch: LoadedBatch, split: str, *, reads: bool) -> None:
        """Check a loader whose first batch is about to feed a step.

        With `reads=False`, check only `batch` and read nothing more from the loader.
        """
        monitor = self.monitor_of(batch.source, split)
        if split == "train":
            self.training = monitor
        elif self.training is not None:
            monitor.request.train = self.training.request.source
        if reads and batch.source.dataset is not None:  # the script may have kept only the batches
            self.check_before({split: batch.source})
        if batch.value is not None:
            self._inspect(monitor, batch)

    def change_split(self, source: Source, guessed: str, split: str) -> None:
        """Move the monitor of `source` to `split`, after the `guessed` split proved to be wrong."""
        monitors = source.monitors
        if (monitor := monitors.pop(guessed, None)) is not None:
            monitor.request.split, monitor.request.train = split, None
            monitors[split] = monitor

    def watch(self, loader: Iterable[Any], split: str) -> WatchedLoader:
        """Return a wrapper of `loader` that turns each failure into an error or a warning."""
        watched = WatchedLoader(loader, split, lambda own: self.monitor_of(own, split))
        self._watched.add(watched)
        return watched

    def monitor_of(self, loader: Any, split: str) -> LoaderMonitor:
        """Return the monitor of a loader or a `Source` in `split`, creating it on first use."""
        source = loader if isinstance(loader, Source) else self._source_of(loader, split)
        monitors = source.monitors
        if split not in monitors:
            train = None if split == "train" or self.training is None else self.training.source
            request = CheckRequest(source, split, train, self._check != "full", self._ranks)
            monitors[split] = LoaderMonitor(request, self)
            if split == "train" and self._knows_splits:
                self.training = monitors[split]
        return monitors[split]

    def monitors(self) -> list[LoaderMonitor]:
        """Return the monitors of all loaders that the script still holds."""
        sources = [known.source for known in list(self._known.values())]
        return [monitor for source in sources for monitor in source.monitors.values()]

    def _source_of(self, loader: Any, split: str) -> Source:
        known, key = self._known, id(loader)
        if key not in known:
            try:
                reference = weakref.ref(loader, lambda _: known.pop(key).source.let_go())
            except TypeError:  # a list has no weak reference, so keep only each split's latest
                reference = None
                for other, earlier in list(known.items()):
                    if earlier.loader is None and split in earlier.source.monitors:
                        del known[other]
            known[key] = _KnownLoader(reference, WeakSource.of(loader))
        return known[key].source

    def report(self, problems: Problems, split: str, footer: str = "") -> None:
        """Raise DataError if `problems` has an error. Otherwise pass its facts to the rules."""
        if (error := problems.error(split, self._rank, footer)) is not None:
            raise error
        self.observe(split, problems.facts)

    def observe(self, split: str, gather: Callable[[], Iterable[object]]) -> None:
        """Pass the facts that `gather` returns to the rules. If it raises, report a fault."""
        facts: Iterable[object] = ()
        with best_effort(f"looking at the {split} data", self._runner.on_fault):
            facts = gather()
        self._rules[split].check(*facts)

    def end_pass(self, ended: EndedPass) -> None:
        """Raise DataError if there is nothing to train on. Otherwise pass `ended` to the rules."""
        if ended.split == "train" and not (ended.batches or ended.gave_batches_before):
            self.report(Problems([Problem("").refuse(ended)]), ended.split)
        self._rules[ended.split].check(ended)

    def inspect(self, monitor: LoaderMonitor, batch: LoadedBatch) -> None:
        """Check `batch` if its loader has had none checked, or if hapi is about to fail on it."""
        if self._knows_splits:
            self._inspect(monitor, batch)

    def _inspect(self, monitor: LoaderMonitor, batch: LoadedBatch) -> None:
        request = monitor.request
        # hapi fails on a batch without a leading array outside the step, so `on_step_error` would
        # never explain it.
        is_unfit = isinstance(self._model, paddle.Model) and not starts_with_an_array(batch.value)
        if is_unfit or (self._check and not monitor.is_tried):
            monitor.is_tried = True
            source = Source.of([plain(batch.value)])
            is_optional = not is_unfit and request.quick
            request = dataclasses.replace(
                request, source=source, quick=True, is_optional=is_optional
            )
            result = self._run_check(request, math.inf)
            # Other errors are left for the step to raise, where their sample can be named.
            if is_unfit:
                self.report(result.problems, request.split)
            self._rules[request.split].check(*result.problems.facts(), *result.facts)

    def on_after_backward(self, step: Step | None) -> None:
        if self._names_nan and step and step.batch and step.batch.has_nonfinite and not step.scaler:
            parameters = [p for call in step.calls if call.layer for p in call.layer.parameters()]
            self._has_bad_gradient |= not gradients.all_finite([], parameters)

    def on_step_end(self, step: Step) -> None:
        """Warn about NaN inputs if they made the loss or gradients non-finite.

        Only the first step with a non-finite batch, loss or gradient is checked. A later one cannot
        show whether the NaN does harm.
        """
        if not self._names_nan:
            return
        value = step.metrics.get("loss")
        is_nonfinite = self._has_bad_gradient or (
            isinstance(value, float) and not math.isfinite(value)
        )
        if is_nonfinite:
            step.match_batches()
        for batch in step.batches if is_nonfinite else ():
            explainer = self.monitor_of(batch.source, batch.mode).request.explainer()
            found = loss.nonfinite_values(explainer, Batch.loaded(batch, 1), in_step=True)
            self.report(Problems(map(Problem.of, found)), batch.mode)
        if is_nonfinite or any(batch.has_nonfinite for batch in step.batches):
            self._names_nan = self.wants_nonfinite = False

    def on_step_error(self, step: Step, error: BaseException) -> None:
        """Raise a DataError in place of the step's error, if its batch is the cause."""
        if not isinstance(error, Exception) or isinstance(error, ProbeError | Warning):
            return
        problems = []
        # After an error on a device, nothing more may run there; the original error then stands.
        with best_effort("explaining a failed step", expected=OUTSIDE_ERRORS):
            step.match_batches()
            call = step.calls[-1] if step.calls else None
            batch = step.batch if step.inputs or call is None else call.batch
            if batch is None and len(step.batches) == 1:  # its labels are traced by their values
                batch = step.batches[0]
            if batch is not None and (failed := self._failed_run(step, batch, error)) is not None:
                request, feed = self.monitor_of(batch.source, batch.mode).request, failed[0]
                # Without a fork, only the first step that raises is run again.
                runs_here = feed.specs is None and not process.can_fork_with(feed.network)
                if not runs_here or self.rerun_permit.take():
                    found = check.blame(request, feed, error, *failed[1:])
                    problems = plain_step.about_samples(found)
        if (blamed := Problems(problems, step.rows).error(step.mode, self._rank)) is not None:
            raise also_caught_as(blamed, error) from error

    def blame_feed(
        self, step: Step, graph: ir.ProgramGraph, feed: Mapping[str, Any], error: BaseException
    ) -> None:
        """Raise a DataError in place of a static run's `error` if an id or label caused it."""
        if not isinstance(error, Exception) or isinstance(error, ProbeError | Warning):
            return
        problems = Problems()
        with best_effort("explaining a failed run", expected=OUTSIDE_ERRORS):
            step.match_batches()
            if (batch := step.batch) is not None:
                explainer = self.monitor_of(batch.source, batch.mode).request.explainer()
                problems.extend(static_programs.out_of_range(explainer, batch, graph, feed))
        if (blamed := problems.error(step.mode, self._rank)) is not None:
            raise also_caught_as(blamed, error) from error

    def _failed_run(
        self, step: Step, batch: LoadedBatch, error: Exception
    ) -> tuple[ModelInputs, Batch, Batch | None, Batch | None] | None:
        """Return the model, the failed batch, the previous batch and a batch that the model took.

        Return None if there is no model and the step cannot be rebuilt.
        """
        if self._model is None:
            rebuilt = plain_step.rebuild(step.calls[-1], batch, error) if step.calls else None
            return rebuilt and (*rebuilt, None, None)
        feed = ModelInputs.of(self._model)
        if batch.value is None:  # the loop has read ahead
            batch = dataclasses.replace(batch, value=[*step.inputs, *step.labels], arrays=None)
        earlier = [
            w.previous for w in self._watched if w.latest is batch and w.previous.value is not None
        ]
        before = Batch.loaded(earlier[0], feed.inputs) if earlier else None
        return feed, Batch.loaded(batch, feed.inputs), before, self._trained.good

    @property
    def _rank(self) -> int | None:
        return None if self._ranks is None else self._ranks[0]

    def _run_check(self, request: CheckRequest, deadline: float) -> CheckResult:
        """Run the check of one split, and report its notes and faults but not its problems."""
        split, result = request.split, CheckResult()
        shown = self._verbose and not request.quick and not self._rank
        title = sentence("Checking the {split} data", split=split)
        with (
            best_effort(
                f"checking the {split} data", self._runner.on_fault, expected=OUTSIDE_ERRORS
            ) as attempt,
            _progress_bar(title, plan.size_of(request.source), shown) as progress,
        ):
            feed = None if self._model is None else ModelInputs.of(self._model)
            if request.is_optional and not process.can_fork_with(feed and feed.network):
                request = dataclasses.replace(request, waits_for_step=True)
            good = self._trained.good
            result = check.check_split(request, feed, good, deadline, progress)
            progress(result.checked)
        if attempt.error is not None:
            why = sentence("the check failed ({error})", error=format_error(attempt.error))
            result.remarks.append(checker.not_tried(split, why))
        if split == "train":
            self._trained = result
        elif self._compares_datasets:
            result.facts.append(TwoScales(self._trained.scales, result.scales))
        for doing, error in result.faults.items():
            self._runner.on_fault(doing, error)  # type: ignore[arg-type]
        for note in result.notes:
            self._on_note(Note(note))
        return result


@contextlib.contextmanager
def _progress_bar(title: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda checked: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    options: Any = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    stream: Any = text.SafeStream(sys.stderr)
    with Progress(*columns, console=Console(file=stream), **options) as bar:
        task = bar.add_task(title, total=total)
        yield lambda checked: bar.update(task, completed=checked, refresh=True)
