"""Samples that are not what they seem: one buffer, changed by reading, or read by every worker."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from hapi_probe.bridge.batches import Path, leaves
from hapi_probe.bridge.loader.source import Source
from hapi_probe.bridge.state import RandomState
from hapi_probe.datacheck import datasets
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.fields import fingerprint
from hapi_probe.datacheck.problem import Problem

_STREAM_SAMPLES_MARKED = 1024
_STREAM_BYTES_MARKED = 1 << 26
_BATCHES_MARKED = 2


def _prints(sample: Any) -> dict[Path, bytes]:
    return {path: fingerprint(value) for path, value in leaves(sample, whole_lists=True)}


def _changed(before: dict[Path, bytes], sample: Any) -> Path | None:
    return next((p for p, mark in _prints(sample).items() if mark != before.get(p)), None)


class FirstSamples:
    """Remembers what the first samples of a batch held when they were read."""

    def __init__(self, explainer: ReadErrorExplainer) -> None:
        self.explainer, self.source = explainer, explainer.source
        self._generators = RandomState.capture()
        self._seen: list[tuple[Any, Any, dict[Path, bytes]]] = []

    def add(self, key: Any, sample: Any) -> None:
        if len(self._seen) < 8:
            self._seen.append((key, sample, _prints(sample)))

    def shared_buffer(self) -> list[Problem]:
        lines = [
            "A batch is made once all its samples are read, so every row gets the same values.",
            "Fix: return a new array (or dict) for each sample, for example with .copy().",
        ]
        for key, sample, before in self._seen:
            if (path := _changed(before, sample)) is not None:
                what = "is overwritten when the next samples are read: they share one buffer."
                return [
                    self.explainer.about(key, what, lines=lines, path=path, code="shared-buffer")
                ]
        if (path := self._one_input()) is not None:
            what = "is the very same array in every sample, though the labels differ."
            return [Problem(what, lines[1:], path=path, code="shared-buffer")]
        return []

    def _one_input(self) -> Path | None:
        """The buffer was refilled while the dataset was being built."""
        samples = [leaves(sample, whole_lists=True) for _, sample, _ in self._seen]
        if len(samples) < 4 or any(len(sample) != 2 for sample in samples):
            return None
        (path, first), (label, _) = samples[0]
        shared = isinstance(first, np.ndarray) and all(s[0][1] is first for s in samples)
        varied = shared and first.size > 1 and bool((first != first.flat[0]).any())
        return path if varied and len({p.get(label) for _, _, p in self._seen}) > 1 else None

    @property
    def keeps_changes(self) -> bool:
        """Workers that are forked anew for each epoch take their changes with them."""
        source = self.source
        return not (
            source.stream or source.yields_batches or (source.workers and not source.persistent)
        )

    def changed_by_reading(self) -> list[Problem]:
        source = self.source
        key, first, _ = self._seen[0]
        before, kept = _prints(first), self._stored(key)
        self._generators.restore()
        try:
            again = source.dataset[key]
        except Exception:
            return []
        path = _changed(before, again)
        # A sample may differ because the dataset has its own generator; what it stores may not.
        overwritten = len(self._seen) > 1 and _changed(before, first) is not None
        if path is None or not (overwritten or self._stored(key) != kept):
            return []
        what = "changes each time it is read: the dataset's own copy is modified in place."
        lines = [
            "Every epoch would see different data.",
            "Fix: copy before changing it: write x = x / 255 for x /= 255, or use x.copy().",
        ]
        return [self.explainer.about(key, what, lines=lines, path=path, code="changed-by-reading")]

    def _stored(self, key: Any) -> list[bytes]:
        entries = datasets.stored(self.source.dataset, key)
        return [fingerprint(entry) for entry in entries if not np.isscalar(entry)]


def marks(source: Source, samples: list[Any], batches_read: int) -> list[bytes] | None:
    """Fingerprints of a worker's first samples."""
    if batches_read >= _BATCHES_MARKED:
        read = batches_read * len(samples)
        if not source.stream or not samples or read >= _STREAM_SAMPLES_MARKED:
            return None
        size = sum(getattr(value, "nbytes", 0) for _, value in leaves(samples[0]))
        if read * size >= _STREAM_BYTES_MARKED:
            return None
    return [fingerprint(sample) for sample in samples]


class Repeats:
    """Compares what the workers read first."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._marks: dict[int, list[bytes]] = collections.defaultdict(list)
        self._batches: collections.Counter[int] = collections.Counter()

    def add(self, worker: int, marks: list[bytes] | None) -> list[Problem]:
        if not marks:
            return []
        mine = self._marks[worker]
        mine += marks
        self._batches[worker] += 1
        for other, theirs in self._marks.items():
            if other != worker and self._repeats(mine, theirs):
                return [self._problem(*sorted((worker, other)))]
        return []

    def _repeats(self, mine: list[bytes], theirs: list[bytes]) -> bool:
        count = min(len(mine), len(theirs))
        own, other = set(mine), set(theirs)
        # Data with few distinct values repeats within each worker as well.
        distinct = len(own) > 0.9 * len(mine) and len(other) > 0.9 * len(theirs)
        if mine[:count] == theirs[:count]:
            if not self._source.stream:
                return distinct and count >= 4 and self._batches_marked()
            return (distinct and count >= 4) or (count >= 32 and len(own) > 4)
        shared = len(own & other)
        return self._source.stream and distinct and shared >= max(24, 0.8 * count)

    def _batches_marked(self) -> bool:
        """With one batch each, a short dataset that repeats itself on purpose looks the same."""
        return min(self._batches.values()) >= _BATCHES_MARKED

    def _problem(self, one: int, other: int) -> Problem:
        what = f"is repeated: workers {one} and {other} give the same samples."
        lines = [
            "Each worker has its own copy of the dataset, and of any random generator in it.",
            "Fix: make each sample depend on its index, or seed the generator in worker_init_fn.",
        ]
        if self._source.stream:
            lines = [
                f"Each of the {self._source.workers} workers reads the whole stream.",
                "Fix: split it in __iter__ by paddle.io.get_worker_info(), or use num_workers=0.",
            ]
        return Problem(what, lines, code="repeated-by-workers")
