"""Turn the tensors of one step into entries."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from hapi_probe import globs
from hapi_probe.bridge import tensors
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.capture import device
from hapi_probe.options import Options, Reducer
from hapi_probe.record import ABSENT, FINGERPRINTS, MAX_DIMENSIONS, WEIGHT_KINDS, Entry, Samples
from hapi_probe.stats.fingerprint import fingerprint
from hapi_probe.step import Reporter, Step

# (entry, shape of what is kept) -> whether the first axis of the tensor, and of that, is the batch
BatchAxes = Callable[[Entry, tuple[int, ...]], tuple[bool, bool]]


@dataclass(slots=True)
class _Taken:
    entry: Entry
    kept: Any  # on the tensor's device, or None


def reducer_for(options: Options, name: str, kind: str) -> Reducer | None:
    """A lone function is for activations; a weight is reduced only if a glob names it."""
    if isinstance(options.reduce, Mapping):
        return next((f for p, f in options.reduce.items() if globs.matches_series(p, name)), None)
    return None if kind in WEIGHT_KINDS else options.reduce


def reduced(reducer: Reducer, tensor: Any) -> Any:
    with tensors.no_grad_eager():
        # A copy, so that a function which works in place cannot change training.
        own = (
            paddle.to_tensor(tensor) if isinstance(tensor, np.ndarray) else tensor.detach().clone()
        )
        result = reducer(own)
    if not tensors.is_tensor(result):
        raise TypeError(f"it returned a {type(result).__name__}, not a tensor")
    return result


class Collector:
    """On the CPU it copies tensors; on a device it summarises them there and moves them once."""

    def __init__(
        self,
        options: Options,
        step: Step,
        reporter: Reporter,
        unit_axis: Callable[[tuple[int, ...]], int] = lambda shape: -1,
    ) -> None:
        self._options, self.step, self._reporter = options, step, reporter
        self._unit_axis = unit_axis
        self._keeps = options.tensors and reporter.keeps_tensors
        self._taken: list[_Taken] = []
        self._fingerprints: list[Entry] = []
        self._transfer = Transfer()

    @property
    def _real_rows(self) -> np.ndarray | None:
        return None if self.step.padding is None else np.flatnonzero(~self.step.padding)

    def shapes(self) -> list[tuple[Entry, tuple[int, ...]]]:
        """Each entry so far, with the shape of what is kept of it."""
        return [
            (t.entry, t.entry.shape if t.kept is None else tuple(t.kept.shape)) for t in self._taken
        ]

    def add(self, name: str, kind: str, tensor: Any, layer_class: str = "") -> Entry:
        """Take a Paddle tensor or a NumPy array, which may change as soon as this returns."""
        tensor = tensors.dense(tensor)
        shape = tuple(tensor.shape)
        if len(shape) > MAX_DIMENSIONS:
            raise ValueError(f"it has {len(shape)} axes, and a run holds {MAX_DIMENSIONS} at most")
        entry = Entry(name, kind, shape, tensors.dtype_name(tensor), layer_class)
        entry.unit_axis = self._unit_axis(shape)
        taken = _Taken(entry, None)
        if tensors.on_host(tensor):
            entry.whole = tensors.to_numpy(tensor)
        else:
            has_batch = kind not in WEIGHT_KINDS and shape[:1] == (self.step.batch_size,)
            device.digest(entry, tensor, self._real_rows if has_batch else None, self._transfer)
        if self._keeps:
            taken.kept = self._kept(entry, tensor)
        self._taken.append(taken)
        return entry

    def add_fingerprints(self, name: str, given: Iterable[Any]) -> None:
        """A row for each tensor, as `analysis.fingerprint` makes it."""
        usable = [tensors.dense(tensor) for tensor in given if tensors.has_values(tensor)]
        rows, unread = np.zeros((len(usable), 2)), []
        for row, tensor in enumerate(usable):
            if not (size := math.prod(tensor.shape)):
                continue
            if not tensors.on_host(tensor):
                keep = functools.partial(np.copyto, rows[row])
                self._transfer.add(device.fingerprint(tensor), keep)
            elif size < tensors.LARGE_VALUES:
                unread.append((row, tensors.to_numpy(tensor)))
            else:  # a copy of a large model's weights would fill the queue
                with np.errstate(all="ignore"):
                    rows[row] = fingerprint(tensors.peek(tensor))
        if usable:
            entry = Entry(name, FINGERPRINTS, rows.shape, "float64", kept=rows, unread=unread)
            self._fingerprints.append(entry)

    def finish(self, batch_axes: BatchAxes) -> tuple[list[Entry], Samples | None]:
        for taken, (entry, kept_shape) in zip(self._taken, self.shapes(), strict=True):
            whole_has_batch = False
            if entry.kind not in WEIGHT_KINDS:
                whole_has_batch, entry.batch_first = batch_axes(entry, kept_shape)
            kept = self._wanted_rows(taken.kept) if entry.batch_first else taken.kept
            if whole_has_batch and self._real_rows is not None:
                entry.shape = (len(self._real_rows), *entry.shape[1:])
                entry.whole = None if entry.whole is None else entry.whole[self._real_rows]
            if kept is not None:
                self._fetch(kept, functools.partial(setattr, entry, "kept"))
        columns: dict[str, np.ndarray] = {}
        for name, values in self.step.per_sample.items():
            self._fetch(values, functools.partial(columns.__setitem__, name))
        for metrics in (*self.step.held_metrics, self.step.metrics):
            self._transfer.add_metrics(metrics)
        self._transfer.run()
        return [*(t.entry for t in self._taken), *self._fingerprints], self._samples(columns)

    def _fetch(self, tensor: Any, deliver: Callable[[np.ndarray], None]) -> None:
        if isinstance(tensor, np.ndarray):
            deliver(tensor)
        else:
            self._transfer.add(tensor, deliver)

    def _kept(self, entry: Entry, tensor: Any) -> Any:
        reducer = reducer_for(self._options, entry.name, entry.kind)
        if reducer is None:
            return tensors.snapshot(tensor) if entry.whole is None else entry.whole
        try:
            result = reduced(reducer, tensor)
        except Exception as error:
            self._reporter.fault(f"applying `reduce` to {entry.name!r} {list(entry.shape)}", error)
            return None
        return tensors.to_numpy(result) if tensors.on_host(result) else result

    def _wanted_rows(self, kept: Any) -> Any:
        if kept is not None and self._real_rows is not None:
            kept = device.take_rows(kept, self._real_rows)
        most = self._options.max_rows
        if kept is None or most is None or kept.shape[0] <= most:
            return kept
        return kept[:most].copy() if isinstance(kept, np.ndarray) else kept[:most]

    def _samples(self, columns: dict[str, np.ndarray]) -> Samples | None:
        size, indices = self.step.batch_size, self.step.indices
        if indices is not None and len(indices) != size:
            indices = None
        columns = {name: values for name, values in columns.items() if values.size == size}
        if indices is None and not columns:
            return None
        rows = slice(None) if self._real_rows is None else self._real_rows
        outcome = [
            columns[name].reshape(-1).astype(np.float64)
            if name in columns
            else np.full(size, ABSENT)
            for name in ("loss", "label", "prediction")
        ]
        index = np.full(size, -1, np.int64) if indices is None else np.array(indices, np.int64)
        return Samples(index[rows], *(column[rows] for column in outcome))
