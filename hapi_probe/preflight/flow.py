"""Judge a loader's batches and faults as they flow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from hapi_probe.bridge.batches import leaves
from hapi_probe.bridge.loader import WatchedLoader
from hapi_probe.bridge.loader_fetch import Failure, Fault
from hapi_probe.preflight import aliasing, judge, timing
from hapi_probe.preflight.problem import Problem, Problems
from hapi_probe.preflight.reader import Job


class Flow:
    """The listener of one watched loader.

    `tell` raises or warns. `inspect` judges the batch last handed out, for data that could not be
    tried beforehand; `recheck` reads batches again, for a fault that came without its sample.
    """

    def __init__(
        self,
        job: Job,
        *,
        rules: bool,
        fed_by_hapi: bool,
        tell: Callable[[Problems], None],
        inspect: Callable[[WatchedLoader], None],
        recheck: Callable[[list[list[Any]]], Problems],
        untried: bool,
    ) -> None:
        self.job, self._rules, self._fed_by_hapi = job, rules, fed_by_hapi
        self._tell, self._inspect, self._recheck, self._untried = tell, inspect, recheck, untried
        self._explainer = job.explainer()
        self._repeats = aliasing.Repeats(job.source)
        self._passes = self._batches = 0

    def explain(self, failure: Failure) -> list[Problem]:
        return self._explainer.explain(failure)

    def mark(self, samples: list[Any], batches_read: int) -> list[bytes] | None:
        if self._rules and not self._passes and self.job.source.workers > 1:
            with contextlib.suppress(Exception):
                return aliasing.marks(self.job.source, samples, batches_read)
        return None

    def handed(self, watched: WatchedLoader) -> None:
        self._batches += 1
        note = watched.latest.note
        if note is not None and note.marks and not self._passes:
            self._tell(Problems(self._repeats.add(note.worker, note.marks)))
        # hapi fails on such a batch outside its step, where nobody would ask whose fault it is.
        if self._untried or (self._fed_by_hapi and not _starts_with_an_array(watched.latest.batch)):
            self._untried = False
            self._inspect(watched)

    def ended(self, batches: int, fault: Fault | None) -> None:
        self._passes += 1
        job = self.job
        if fault is None:
            if not batches:
                again = self._batches > 0
                self._tell(Problems([judge.empty_epoch(job.source, job.split, again=again)]))
            return
        if fault.exit_code is not None:
            problems = [judge.death(self._explainer, fault.index, fault.exit_code, fault.worker)]
        else:
            problems = fault.explanation
        if fault.pending and job.source.workers and not job.source.stream and job.source.batched:
            found = self._recheck([list(asked) for asked in fault.pending])
            if found.bad:
                self._tell(found)
        for problem in problems:
            problem.error = fault.error
            if not self._batches and job.split == "train":  # nothing was trained at all
                problem.code = None
        self._tell(Problems(problems))

    def slowest_transform(self) -> tuple[str, float] | None:
        return timing.slowest_transform(self.job.source)


def _starts_with_an_array(batch: Any) -> bool:
    if isinstance(batch, (list, tuple)) and batch and not isinstance(batch[0], Mapping):
        batch = batch[0]
    first = leaves(batch)[:1]
    shape = getattr(first[0][1], "shape", ()) if first else ()
    return callable(shape) or len(shape) > 0
