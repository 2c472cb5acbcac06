"""The `Collector`, which turns the tensors of one step into `Entry` objects."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.capture import device
from hapi_probe.capture.samples.sample_rows import fill_samples
from hapi_probe.common import globs
from hapi_probe.common.text import sentence
from hapi_probe.errors import OUTSIDE_ERRORS, StoreError, best_effort
from hapi_probe.options import Options, Reducer
from hapi_probe.record import FINGERPRINTS, MAX_DIMENSIONS, WEIGHT_KINDS, Entry, Lack
from hapi_probe.stats.fingerprint import fingerprint
from hapi_probe.stats.summary import digest
from hapi_probe.step import Call, LoadedBatch, RecorderProtocol, Step

# Takes an entry, its tensor, that tensor after `reduce`, and the batch size. Returns, for each of
# the two tensors, whether its first axis is the batch.
FirstAxes = Callable[[Entry, Any, Any, int], tuple[bool, bool]]


def reducer_for(options: Options, name: str, kind: str) -> Reducer | None:
    """Return the function of the `reduce` option that applies to this series, or None.

    A single function applies to everything but weights and their gradients. Those are reduced only
    if `reduce` is a dict with a glob that matches them.
    """
    if isinstance(options.reduce, Mapping):
        return next((f for p, f in options.reduce.items() if globs.matches_series(p, name)), None)
    return None if kind in WEIGHT_KINDS else options.reduce


def reduced(reducer: Reducer, tensor: Any) -> Any:
    with tensors.no_grad_eager():
        # A copy, so that a function which works in place cannot change training.
        is_array = isinstance(tensor, np.ndarray)
        result = reducer(paddle.to_tensor(tensor) if is_array else tensors.snapshot(tensor))
    if not tensors.is_tensor(result):
        raise TypeError(sentence("it returned a {kind}, not a tensor", kind=type(result).__name__))
    return result


def unused_reducers(options: Options, recorded: Iterable[str]) -> list[Lack]:
    """Return a `Lack` for each glob in `reduce` that matches none of the `recorded` names."""
    names = list(recorded)
    return [
        Lack(
            sentence("{names} in `reduce` matches nothing that was recorded.", names="{}"),
            [pattern],
        )
        for pattern in (options.reduce if isinstance(options.reduce, Mapping) else ())
        if not any(globs.matches_series(pattern, name) for name in names)
    ]


class Collector:
    """Gathers the entries of one recorded step.

    A CPU tensor is copied for the writer thread to summarise, or is summarised at once if the queue
    is full. A tensor on a device is summarised there, and `finish` fetches all results together.
    """

    def __init__(
        self,
        options: Options,
        step: Step,
        recorder: RecorderProtocol,
        first_axes: FirstAxes,
        unit_axis: Callable[[tuple[int, ...]], int],
    ) -> None:
        self._options, self.step, self._recorder = options, step, recorder
        self._first_axes, self._unit_axis = first_axes, unit_axis
        self.keeps_tensors = options.tensors and recorder.keeps_tensors
        self._held_bytes = 0
        self.entries: list[Entry] = []
        self._fingerprints: list[Entry] = []
        self._sources: list[tuple[Entry, Call | None, LoadedBatch | None]] = []
        self._transfer = Transfer()

    def reserve(self, tensor: Any) -> bool:
        """Reserve room in the writer's queue for a copy of `tensor`. Return False if it is full."""
        size = math.prod(tensor.shape) * tensors.numpy_dtype(tensors.dtype_name(tensor)).itemsize
        fits = self._held_bytes + size <= self._recorder.room
        self._held_bytes += size * fits
        return fits

    def add(
        self, name: str, kind: str, tensor: Any, layer_class: str = "", call: Call | None = None
    ) -> Entry:
        self.entries.append(entry := self.entry_for(name, kind, tensor, layer_class, call))
        return entry

    def entry_for(
        self, name: str, kind: str, tensor: Any, layer_class: str, call: Call | None
    ) -> Entry:
        """Return an `Entry` for a tensor or an array, without adding it to `entries`.

        The tensor may be changed afterwards. `call` is the call of the network that produced it.
        """
        tensor = tensors.dense(tensor)
        shape = tuple(tensor.shape)
        entry = Entry(name, kind, shape, tensors.dtype_name(tensor), layer_class, call=id(call))
        if len(shape) > MAX_DIMENSIONS:
            raise StoreError(
                sentence(
                    "it has {count} axes, and a run holds {most} at most",
                    count=len(shape),
                    most=MAX_DIMENSIONS,
                )
            )
        entry.unit_axis, on_host = self._unit_axis(shape), tensors.on_host(tensor)
        kept = self._reduced(entry, tensor) if self.keeps_tensors else None
        batch, rows = (self.step.batch, self.step.rows) if call is None else (call.batch, call.size)
        whole_first = False
        if kind not in WEIGHT_KINDS:
            whole_first, entry.batch_first = self._first_axes(entry, tensor, kept, rows)
            self._sources.append((entry, call, batch))
        real_rows = None if batch is None else batch.real_rows
        counted = real_rows if whole_first else None
        if counted is not None:
            entry.shape = (len(counted), *shape[1:])
        if not on_host:
            device.digest(entry, tensor, counted, self._transfer)
        else:
            is_held = kept is tensor or self.reserve(tensor)
            values = tensors.to_numpy(tensor) if is_held else tensors.peek(tensor, as_bits=True)
            kept = values if kept is tensor else kept
            entry.whole = values if counted is None else values[counted]
            if not is_held:
                entry.digest, entry.whole = (
                    digest(entry.whole, entry.activation, entry.unit_axis),
                    None,
                )
        if kept is not None:
            kept = self._wanted_rows(kept, real_rows) if entry.batch_first else kept
            self._fetch(kept, functools.partial(setattr, entry, "kept"))
        return entry

    def add_fingerprints(self, name: str, given: Iterable[Any]) -> None:
        """Add an entry with one row for each tensor: its fingerprint from `stats.fingerprint`."""
        doing = f"taking the fingerprints of the {name}"  # untranslated
        with best_effort(doing, self._recorder.fault, expected=OUTSIDE_ERRORS):
            self._add_fingerprints(name, [tensors.dense(t) for t in given if tensors.has_values(t)])

    def _add_fingerprints(self, name: str, usable: list[Any]) -> None:
        rows, unread, on_device = (
            np.zeros((len(usable), 2)),
            [],
            device.Fingerprints(self._transfer),
        )
        for row, tensor in enumerate(usable):
            if not (size := math.prod(tensor.shape)):
                continue
            if not tensors.on_host(tensor):
                on_device.add(tensor, functools.partial(np.copyto, rows[row]))
            elif size < tensors.LARGE_VALUES and self.reserve(tensor):
                unread.append((row, tensors.to_numpy(tensor)))
            else:  # a copy of a large model's weights would fill the queue
                with np.errstate(all="ignore"):
                    rows[row] = fingerprint(tensors.peek(tensor, as_bits=True))
        on_device.send()
        if usable:
            entry = Entry(name, FINGERPRINTS, rows.shape, "float64", kept=rows, unread=unread)
            entry.first_sample = -1
            self._fingerprints.append(entry)

    def finish(self) -> None:
        """Fetch what is on a device, and fill in the step's entries and samples."""
        step = self.step
        first_samples = fill_samples(step, self._recorder.device_queue)
        self._recorder.device_queue.send_with(self._transfer)
        self._transfer.add_metrics(step.metrics)
        self._transfer.run()
        for entry, call, batch in self._sources:
            # Outside a call the batch was a guess, which holds only if it is still `step.batch`.
            known = batch is not None and (call is not None or batch is step.batch)
            entry.first_sample = first_samples.get(batch, -1) if known else -1
        step.entries = [*self.entries, *self._fingerprints]

    def _fetch(self, tensor: Any, deliver: Callable[[np.ndarray], None]) -> None:
        if isinstance(tensor, np.ndarray):
            deliver(tensor)
        else:
            self._transfer.add(tensor, deliver)

    def _reduced(self, entry: Entry, tensor: Any) -> Any:
        """Return `tensor` after the `reduce` option, or None if the user's function failed."""
        reducer = reducer_for(self._options, entry.name, entry.kind)
        if reducer is None:
            return tensor
        with best_effort(
            f"applying `reduce` to {entry.name!r}", self._recorder.fault, expected=True
        ):
            result = reduced(reducer, tensor)
            return tensors.to_numpy(result) if tensors.on_host(result) else result
        return None

    def _wanted_rows(self, kept: Any, real_rows: np.ndarray | None) -> Any:
        if real_rows is not None:
            kept = device.take_rows(kept, real_rows)
        most = self._options.max_rows
        if most is None or kept.shape[0] <= most:
            return kept
        return kept[:most].copy() if isinstance(kept, np.ndarray) else kept[:most]
