"""Samples that are not what they seem: one buffer, changed by reading, or read by every worker."""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Any

import numpy as np

from hapi_probe.bridge import nested
from hapi_probe.bridge.loader.source import Source
from hapi_probe.bridge.nested import Path
from hapi_probe.bridge.rng import RngState
from hapi_probe.datacheck import datasets
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.fields import fingerprint
from hapi_probe.datacheck.problem import Problem
from hapi_probe.errors import best_effort
from hapi_probe.sandbox import process

_STREAM_SAMPLES_MARKED = 1024
_STREAM_BYTES_MARKED = 1 << 26
_BATCHES_MARKED = 2


def _prints(sample: Any) -> dict[Path, bytes]:
    return {path: fingerprint(value) for path, value in nested.fields(sample, whole_lists=True)}


def _changed(before: dict[Path, bytes], sample: Any) -> Path | None:
    return next((p for p, mark in _prints(sample).items() if mark != before.get(p)), None)


class FirstSamples:
    """The first samples of a batch, with what they held at the moment that each was read."""

    def __init__(self, explainer: ReadErrorExplainer, may_read_again: bool) -> None:
        self.explainer, self.source = explainer, explainer.source
        self.generators = RngState.now() if may_read_again else None
        self.seen: list[tuple[Any, Any, dict[Path, bytes]]] = []

    def add(self, key: Any, sample: Any) -> None:
        if len(self.seen) < 8:
            self.seen.append((key, sample, _prints(sample)))


def shared_buffer(first: FirstSamples) -> list[Problem]:
    lines = [
        "A batch is made once all its samples are read, so every row gets the same values.",
        "Fix: return a new array (or dict) for each sample, for example with .copy().",
    ]
    for key, sample, before in first.seen:
        if (path := _changed(before, sample)) is not None:
            what = "is overwritten when the next samples are read: they share one buffer."
            return [first.explainer.about(key, what, lines=lines, path=path)]
    # The buffer may have been refilled while the dataset was being built.
    samples = [nested.fields(sample, whole_lists=True) for _, sample, _ in first.seen]
    if len(samples) < 4 or any(len(sample) != 2 for sample in samples):
        return []
    (path, array), (label, _) = samples[0]
    shared = isinstance(array, np.ndarray) and all(s[0][1] is array for s in samples)
    varied = shared and array.size > 1 and bool((array != array.flat[0]).any())
    if not varied or len({prints.get(label) for _, _, prints in first.seen}) < 2:
        return []
    what = "is the very same array in every sample, though the labels differ."
    return [Problem(what, lines[1:], path=path)]


def changed_by_reading(first: FirstSamples) -> list[Problem]:
    source, generators, (key, sample, _) = first.source, first.generators, first.seen[0]
    # Workers that are forked anew for each epoch take their changes with them.
    forgets = source.stream or source.yields_batches or (source.workers and not source.persistent)
    if generators is None or forgets or any(_changed(p, s) is not None for _, s, p in first.seen):
        return []

    def stored() -> list[bytes]:
        return [fingerprint(e) for e in datasets.stored(source.dataset, key) if not np.isscalar(e)]

    def read_again() -> Path | None:
        before, kept = _prints(sample), stored()
        generators.restore()
        with best_effort("reading a sample again", expected=True):
            path = _changed(before, source.dataset[key])
            # A sample may differ because the dataset has its own generator; what it stores may not.
            overwritten = len(first.seen) > 1 and _changed(before, sample) is not None
            return path if overwritten or stored() != kept else None
        return None

    path = None
    # In a fork of its own: a dataset that counts its reads must not get one too many.
    with contextlib.suppress(process.ChildFailed):
        path = process.call_forked(read_again, math.inf)
    what = "changes each time it is read: the dataset's own copy is modified in place."
    lines = [
        "Every epoch would see different data.",
        "Fix: copy before changing it: write x = x / 255 for x /= 255, or use x.copy().",
    ]
    return [] if path is None else [first.explainer.about(key, what, lines=lines, path=path)]


def marks(source: Source, samples: list[Any], batches_read: int) -> list[bytes] | None:
    """Fingerprints of a worker's first samples."""
    if batches_read >= _BATCHES_MARKED:
        read = batches_read * len(samples)
        if not source.stream or not samples or read >= _STREAM_SAMPLES_MARKED:
            return None
        size = sum(getattr(value, "nbytes", 0) for _, value in nested.fields(samples[0]))
        if read * size >= _STREAM_BYTES_MARKED:
            return None
    return [fingerprint(sample) for sample in samples]


class WorkerMarks:
    """The fingerprints of what each worker has read first."""

    def __init__(self, source: Source) -> None:
        self.source, self.latest = source, 0
        self.marks: dict[int, list[bytes]] = collections.defaultdict(list)
        self.batches: collections.Counter[int] = collections.Counter()

    def add(self, worker: int, marks: list[bytes]) -> None:
        self.latest = worker
        self.marks[worker] += marks
        self.batches[worker] += 1


def repeated_by_workers(seen: WorkerMarks) -> list[Problem]:
    source, mine = seen.source, seen.marks[seen.latest]
    others = [
        n for n, theirs in seen.marks.items() if n != seen.latest and _repeats(seen, mine, theirs)
    ]
    if not others:
        return []
    one, other = sorted((seen.latest, others[0]))
    lines = [
        "Each worker has its own copy of the dataset, and of any random generator in it.",
        "Fix: make each sample depend on its index, or seed the generator in worker_init_fn.",
    ]
    if source.stream:
        lines = [
            f"Each of the {source.workers} workers reads the whole stream.",
            "Fix: split it in __iter__ by paddle.io.get_worker_info(), or use num_workers=0.",
        ]
    return [Problem(f"is repeated: workers {one} and {other} give the same samples.", lines)]


def _repeats(seen: WorkerMarks, mine: list[bytes], theirs: list[bytes]) -> bool:
    count = min(len(mine), len(theirs))
    own, other = set(mine), set(theirs)
    # Data with few distinct values repeats within each worker as well.
    distinct = len(own) > 0.9 * len(mine) and len(other) > 0.9 * len(theirs)
    if mine[:count] != theirs[:count]:
        return seen.source.stream and distinct and len(own & other) >= max(24, 0.8 * count)
    if seen.source.stream:
        return (distinct and count >= 4) or (count >= 32 and len(own) > 4)
    # With one batch each, a short dataset that repeats itself on purpose looks the same.
    return distinct and count >= 4 and min(seen.batches.values()) >= _BATCHES_MARKED
