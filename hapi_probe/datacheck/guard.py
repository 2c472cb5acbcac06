"""The data check as a whole: before the first step, while batches monitor, and on its own."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle.io import DataLoader

from hapi_probe import text
from hapi_probe.bridge.batches import mapped
from hapi_probe.bridge.feed import ModelInputs
from hapi_probe.bridge.loader.source import Source
from hapi_probe.bridge.loader.watched import LoadedBatch, WatchedLoader, unwatched
from hapi_probe.datacheck import check
from hapi_probe.datacheck.checker import SMALL_DATASET, CheckResult, empty_epoch, size_of
from hapi_probe.datacheck.model_trial import Batch
from hapi_probe.datacheck.monitor import LoaderMonitor, starts_with_an_array
from hapi_probe.datacheck.problem import WARNING_CODES, Problems
from hapi_probe.datacheck.reader import CheckRequest, plain
from hapi_probe.datacheck.report import DataReport
from hapi_probe.datacheck.rules import loss, scaling
from hapi_probe.errors import DataError, DataWarning, OptionError

_QUICK_SECONDS = 0.45  # for all splits together
_LEAST_SECONDS = 0.12
_DEFAULT_BATCH_SIZE = 32


class DataGuard:
    """Checks the loaders of one call of `fit`, `evaluate` or `predict`, or of one loop."""

    def __init__(
        self,
        check: str | bool,
        model: Any,
        *,
        ignore: Iterable[str] = (),
        verbose: bool = True,
        ranks: tuple[int, int] | None = None,
    ) -> None:
        if check is not False and check not in ("quick", "full"):
            raise OptionError(f'check must be "quick", "full" or False, not {check!r}.')
        if model is not None and not isinstance(model, (paddle.Model, paddle.nn.Layer)):
            kind = type(model).__name__
            raise OptionError(f"model must be a paddle.Model or a Layer, not a {kind}.")
        self._ignore = {ignore} if isinstance(ignore, str) else set(ignore)
        for code in self._ignore - set(WARNING_CODES):
            raise OptionError(
                f"No warning has the code {code!r}. {text.closest(str(code), WARNING_CODES)}"
            )
        self._check, self._model, self._verbose, self._ranks = check, model, verbose, ranks
        self._train: Source | None = None
        self._trained: CheckResult | None = None
        self._tried: list[Any] = []
        self._warned: dict[tuple[str, str | None], list[DataWarning]] = {}
        self._requests: weakref.WeakKeyDictionary[WatchedLoader, CheckRequest] = (
            weakref.WeakKeyDictionary()
        )

    def check_before(self, loaders: Mapping[str, Any]) -> None:
        """Try each split's loader, and raise DataError or warn of what is wrong with it."""
        if not self._check:
            return
        deadline = time.monotonic() + _QUICK_SECONDS
        splits = sorted(loaders, key=lambda split: split != "train")
        for done, split in enumerate(splits):
            request, now = self._request(loaders[split], split), time.monotonic()
            small = (size_of(request.source) or math.inf) <= SMALL_DATASET
            seconds = (deadline - now) / (1 if small else len(splits) - done)
            outcome = self._check_split(request, now + max(seconds, _LEAST_SECONDS))
            if outcome.checked and not request.source.overrides_iter:
                self._tried.append(request.source.dataset)
            for note in outcome.notes if self._verbose and self._check == "full" else ():
                print(text.printable(note), file=sys.stderr)

    def watch(self, loader: Any, split: str) -> WatchedLoader:
        """A stand-in for the loader, in which each fault becomes an error or a warning."""
        request = self._request(loader, split)

        def recheck(batches: list[list[Any]]) -> Problems:
            again = dataclasses.replace(request, only=batches)
            return check.check_split(again, None, None, math.inf).problems

        monitor = LoaderMonitor(
            request,
            rules=bool(self._check),
            fed_by_hapi=isinstance(self._model, paddle.Model),
            untried=bool(self._check) and not any(d is request.source.dataset for d in self._tried),
            tell=lambda problems: self._tell(problems, split),
            inspect=lambda watched: self._inspect(request, watched),
            recheck=recheck,
            try_nonfinite=lambda watched: self._try_nonfinite(watched, [watched.latest]),
        )
        watched = WatchedLoader(loader, monitor)
        self._requests[watched] = request
        return watched

    def blame(
        self, error: Exception, watched: WatchedLoader, inputs: list[Any], labels: list[Any]
    ) -> DataError | None:
        """The error of a step, retold, if the batch last handed out is the cause."""
        feed, request = self._feed(), self._requests[watched]
        if feed is None:
            return None
        try:
            batch = _batch(watched.latest, feed, [inputs, labels or []])
            before = None if watched.previous.batch is None else _batch(watched.previous, feed)
        except Exception:  # a device that failed gives nothing back
            return None
        with watched.paused():
            problems = check.blame(request, feed, error, batch, before, self._good())
        return Problems(problems).error(request.split, self._rank())

    def loss_not_finite(self, watched: WatchedLoader, inputs: list[Any], labels: list[Any]) -> None:
        """Warn of the sample whose NaN or infinity made the loss non-finite, if there is one."""
        feed, request = self._feed(), self._requests[watched]
        if feed is not None and feed.runs:
            # The step before may have passed its NaN to the gradients only.
            self._try_nonfinite(watched, [watched.latest, watched.previous])
        elif not loss.has_nonfinite(_batch(watched.previous, feed)):
            # Nothing can be tried, but NaN that the last step survived would be a masked one.
            batch = _batch(watched.latest, feed, [inputs, labels or []])
            effect = "The loss of its batch was the first that was not finite."
            self._tell(
                Problems(loss.nonfinite_values(request.explainer(), batch, effect)), request.split
            )

    def _try_nonfinite(self, watched: WatchedLoader, suspects: list[LoadedBatch]) -> None:
        feed, request = self._feed(), self._requests[watched]
        for handed in suspects:
            if feed is None or (request.split, "nonfinite-data") in self._warned:
                return
            if loss.has_nonfinite(batch := _batch(handed, feed)):
                with watched.paused():
                    problems = check.find_nonfinite_samples(request, feed, batch)
                self._tell(Problems(problems), request.split)

    def _request(self, loader: Any, split: str) -> CheckRequest:
        source = Source.of(unwatched(loader))
        if split == "train":
            self._train = source
        train = None if split == "train" else self._train
        return CheckRequest(source, split, train, quick=self._check != "full", ranks=self._ranks)

    def _feed(self) -> ModelInputs | None:
        return None if self._model is None else ModelInputs.of(self._model)

    def _good(self) -> Batch | None:
        return None if self._trained is None else self._trained.good

    def _rank(self) -> int | None:
        return None if self._ranks is None else self._ranks[0]

    def _examine(
        self, request: CheckRequest, deadline: float, *, alone: bool = False
    ) -> CheckResult:
        source, split = request.source, request.split
        shown = self._verbose and not request.quick and not self._rank()
        with _progress_bar(f"Checking the {split} data", size_of(source), shown) as progress:
            outcome = check.check_split(request, self._feed(), self._good(), deadline, progress)
            progress(outcome.checked)
        # A callback may yet fill a stream, and another rank may have the only batch.
        sure = (alone or not source.stream) and (request.quick or not self._rank())
        if outcome.finished and not outcome.batches and sure:
            outcome.problems.extend([empty_epoch(source, split)])
        if split == "train":
            self._trained = outcome
        elif self._trained is not None:
            unlike = scaling.against_training(self._trained.scales, outcome.scales, split)
            outcome.problems.extend(unlike)
        return outcome

    def _check_split(
        self, request: CheckRequest, deadline: float, *, alone: bool = False
    ) -> CheckResult:
        outcome = self._examine(request, deadline, alone=alone)
        self._tell(outcome.problems, request.split, "\n".join(outcome.notes), outcome.checked)
        return outcome

    def _inspect(self, request: CheckRequest, watched: WatchedLoader) -> None:
        """Judge the batch last handed out. An error that the step will meet is left to `blame`."""
        source = Source.of([mapped(plain, watched.latest.batch)])
        with watched.paused():
            outcome = self._examine(
                dataclasses.replace(request, source=source, quick=True), math.inf
            )
        if starts_with_an_array(watched.latest.batch):
            self._warn(outcome.problems, request.split)
        else:
            self._tell(outcome.problems, request.split)

    def _tell(self, problems: Problems, split: str, footer: str = "", tried: int = 0) -> None:
        if (error := problems.error(split, self._rank(), footer, tried)) is not None:
            raise error
        self._warn(problems, split)

    def _warn(self, problems: Problems, split: str) -> None:
        new = [w for w in problems.warnings(split) if (split, w.code) not in self._warned]
        for warning in new:
            if warning.code not in self._ignore:
                self._warned.setdefault((split, warning.code), []).append(warning)
                warnings.warn(warning, stacklevel=_users_frame())


def check_data(
    data: Any,
    model: Any = None,
    *,
    batch_size: int | None = None,
    check: str = "quick",
    ignore: Iterable[str] = (),
) -> DataReport:
    """Check a dataset or a DataLoader as training data, with `model` if one is given.

    Raises DataError where training cannot work, and warns with DataWarning where it would run and
    learn the wrong thing. A dataset is tried in shuffled batches of `batch_size`, 32 by default.
    """
    if check not in ("quick", "full"):
        raise OptionError(f'check must be "quick" or "full", not {check!r}.')
    guard = DataGuard(check, model, ignore=ignore, verbose=sys.stderr.isatty())
    request = guard._request(_loader_for(unwatched(data), batch_size), "train")
    outcome = guard._check_split(request, time.monotonic() + _QUICK_SECONDS, alone=True)
    total = size_of(request.source)
    return DataReport(
        checked=outcome.checked if total is None else min(outcome.checked, total),
        total=total,
        fields=list(outcome.fields.reports.values()),
        warnings=[warning for group in guard._warned.values() for warning in group],
        notes=outcome.notes,
    )


def _loader_for(data: Any, batch_size: int | None) -> Any:
    if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
        raise OptionError(f"batch_size must be a positive integer, not {batch_size!r}.")
    if isinstance(data, DataLoader):
        if batch_size is not None:
            raise OptionError("A DataLoader has its own batch size: leave batch_size out.")
        return data
    if isinstance(data, (str, bytes, Mapping, type)) or not hasattr(data, "__getitem__"):
        raise OptionError(f"data must be a dataset or a DataLoader, not a {type(data).__name__}.")
    size = size_of(Source(data, stream=False))
    if not size:
        return DataLoader(data, batch_size=batch_size or _DEFAULT_BATCH_SIZE)
    # With no batch size given, a short last batch would be of this function's own making.
    rows, drop = batch_size or min(size, _DEFAULT_BATCH_SIZE), batch_size is None
    return DataLoader(data, batch_size=rows, shuffle=True, drop_last=drop)


def _batch(handed: LoadedBatch, feed: ModelInputs | None, fed: Any = None) -> Batch:
    """The batch in NumPy; `fed` is what the step was given, where the watch has no batch."""
    tree = mapped(plain, fed if handed.batch is None else handed.batch)
    positions = handed.positions
    keys = None if positions is None else [i if i >= 0 else None for i in positions.tolist()]
    return Batch.of(tree, 1 if feed is None else feed.inputs, keys)


@contextlib.contextmanager
def _progress_bar(title: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda checked: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    options: Any = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(stderr=True), **options) as bar:
        task = bar.add_task(title, total=total)
        yield lambda checked: bar.update(task, completed=checked, refresh=True)


def _users_frame() -> int:
    """The stack level of the first caller outside this package and Paddle."""
    frame: Any = sys._getframe(1)
    level = 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("hapi_probe", "paddle")
    ):
        frame, level = frame.f_back, level + 1
    return level
