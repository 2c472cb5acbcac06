"""Judge a loader's batches and faults as they monitor."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge.batches import leaves
from hapi_probe.bridge.loader.source import LoaderFault, ReadFailure, Source
from hapi_probe.bridge.loader.watched import WatchedLoader
from hapi_probe.datacheck import checker, timing
from hapi_probe.datacheck.problem import Problem, Problems
from hapi_probe.datacheck.reader import CheckRequest
from hapi_probe.datacheck.rules import aliasing

_SUSPICIONS = 3  # a network that takes so many batches with NaN masks it on purpose


class LoaderMonitor:
    """The listener of one watched loader.

    `tell` raises or warns. `inspect` judges the batch last handed out, for data that could not be
    tried beforehand; `recheck` reads batches again, for a fault that came without its sample;
    `try_nonfinite` finds out whether the model minds a NaN in the batch last handed out.
    """

    def __init__(
        self,
        request: CheckRequest,
        *,
        rules: bool,
        fed_by_hapi: bool,
        tell: Callable[[Problems], None],
        inspect: Callable[[WatchedLoader], None],
        recheck: Callable[[list[list[Any]]], Problems],
        try_nonfinite: Callable[[WatchedLoader], None],
        untried: bool,
    ) -> None:
        self.request, self._rules, self._fed_by_hapi = request, rules, fed_by_hapi
        self._tell, self._inspect, self._recheck, self._untried = tell, inspect, recheck, untried
        self._explainer = request.explainer()
        self._repeats = aliasing.Repeats(request.source)
        self._try_nonfinite = try_nonfinite
        self._passes = self._batches = self._suspicions = 0
        self._rows = 0.0  # in this pass; infinite once they cannot be counted

    def explain(self, failure: ReadFailure) -> list[Problem]:
        return self._explainer.explain(failure)

    def mark(self, samples: list[Any], batches_read: int) -> list[bytes] | None:
        if self._rules and not self._passes and self.request.source.workers > 1:
            with contextlib.suppress(Exception):
                return aliasing.marks(self.request.source, samples, batches_read)
        return None

    def suspects(self, batch: Any) -> bool:
        """Whether the batch holds NaN or infinity. After a ReLU, the loss would never show it."""
        if self._rules and self._suspicions < _SUSPICIONS:
            for _, value in leaves(batch):
                if isinstance(value, paddle.Tensor) and value.place.is_cpu_place():
                    value = value.numpy()
                floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
                if floats and not np.isfinite(value).all():
                    return True
        return False

    def handed(self, watched: WatchedLoader) -> None:
        self._batches += 1
        info, indices = watched.latest.info, watched.indices
        self._rows += math.inf if indices is None else len(indices)
        if info is not None and info.marks and not self._passes:
            self._tell(Problems(self._repeats.add(info.worker, info.marks)))
        if info is not None and info.suspect and self._suspicions < _SUSPICIONS:
            self._suspicions += 1
            self._try_nonfinite(watched)
        # hapi fails on such a batch outside its step, where nobody would ask whose fault it is.
        if self._untried or (self._fed_by_hapi and not starts_with_an_array(watched.latest.batch)):
            self._untried = False
            self._inspect(watched)

    def ended(self, batches: int, fault: LoaderFault | None) -> None:
        self._passes += 1
        request, rows, self._rows = self.request, self._rows, 0.0
        if fault is None:
            if not batches:
                again = self._batches > 0
                self._tell(
                    Problems([checker.empty_epoch(request.source, request.split, again=again)])
                )
            elif self._rules:
                self._tell(Problems(_short_pass(request.source, batches, rows)))
            return
        if fault.exit_code is not None:
            problems = [checker.death(self._explainer, fault.index, fault.exit_code, fault.worker)]
        else:
            problems = fault.explanation
        if (
            fault.pending
            and request.source.workers
            and not request.source.stream
            and request.source.batched
        ):
            found = self._recheck([list(asked) for asked in fault.pending])
            if found.bad:
                self._tell(found)
        for problem in problems:
            problem.error = fault.error
            if not self._batches and request.split == "train":  # nothing was trained at all
                problem.code = None
        self._tell(Problems(problems))

    def slowest_transform(self) -> tuple[str, float] | None:
        return timing.slowest_transform(self.request.source)


def _short_pass(source: Source, batches: int, rows: float) -> list[Problem]:
    """A sampler's length is often a guess, so only a pass of under half the data counts."""
    try:
        promised, size = len(source.sampler), len(source.dataset)
    except Exception:
        return []
    if 2 * batches >= promised or 2 * rows >= size or promised == rows:
        return []
    what = f"ended after {batches:,} of the {promised:,} batches that its sampler announced."
    fix = f"Fix: check __iter__ and __len__ of {type(source.sampler).__name__}."
    return [Problem(what, [fix], code="early-end")]


def starts_with_an_array(batch: Any) -> bool:
    if isinstance(batch, (list, tuple)) and batch and not isinstance(batch[0], Mapping):
        batch = batch[0]
    first = leaves(batch)[:1]
    shape = getattr(first[0][1], "shape", ()) if first else ()
    return callable(shape) or len(shape) > 0
