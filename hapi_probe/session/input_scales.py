"""Measure what a loop gives its network in training and in evaluation, for `eval-scale`.

A loop may scale a batch itself, so the samples of its datasets say nothing on this.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from hapi_probe.bridge import tensors
from hapi_probe.datacheck.batch import Batch
from hapi_probe.datacheck.guard import DataGuard
from hapi_probe.datacheck.observe import scaling
from hapi_probe.loader.source import Source
from hapi_probe.rules.facts.data import Scales, TwoScales
from hapi_probe.step import LoadedBatch, RecorderProtocol, Step, StepListener
from hapi_probe.trace.given_inputs import is_readable, read_thinned

_MOST_CALLS, _MOST_INPUTS, _MOST_KINDS = 4, 8, 16
_ENOUGH_ROWS, _ENOUGH_STEPS = 32, 8


class _Measured:
    """The scales of the inputs that one loader has fed, by network, position and form."""

    def __init__(self) -> None:
        self.scales: dict[Hashable, Scales] = {}
        self.rows = self.steps = 0

    @property
    def is_enough(self) -> bool:
        return self.rows >= _ENOUGH_ROWS or self.steps >= _ENOUGH_STEPS


class InputScales(StepListener):
    """Gives the guard a `TwoScales` for the first steps of each evaluation loader.

    Only calls that are known to be on a loader's batch count, so noise and made-up inputs do not.
    """

    def __init__(self, guard: DataGuard, recorder: RecorderProtocol) -> None:
        self._guard, self._queue = guard, recorder.device_queue
        self._measured: weakref.WeakKeyDictionary[Source, dict[str, _Measured]]
        self._measured = weakref.WeakKeyDictionary()
        self._trained: dict[Hashable, Scales] = {}  # from the latest training loader of each kind
        self._news: dict[Hashable, Scales] = {}

    def on_step_end(self, step: Step) -> None:
        calls = [
            (c.layer, c.batch, [*c.args, *c.kwargs.values()]) for c in step.calls[:_MOST_CALLS]
        ]
        given = [(None, step.batch, list(step.inputs))] if step.inputs else calls
        is_unsure = step.loss_if_evaluated is not None  # it looked like training, and did not train
        for layer, batch, inputs in () if is_unsure or step.mode == "predict" else given:
            if batch is not None:
                self._take(step, None if layer is None else weakref.ref(layer), batch, inputs)
        news, self._news = self._news, {}
        facts = [TwoScales(self._trained[k], news[k], True) for k in news if k in self._trained]
        if facts:
            self._guard.observe(facts[0].other.split, lambda: facts)

    def _take(self, step: Step, network: Hashable, batch: LoadedBatch, inputs: list[Any]) -> None:
        by_mode = self._measured.setdefault(batch.source, {})
        measured = by_mode.get(step.mode) or by_mode.setdefault(step.mode, _Measured())
        if measured.is_enough:
            return
        arrays = tensors.arrays_in(inputs)[:_MOST_INPUTS]
        arrays = [each if tensors.is_tensor(each) else tensors.as_array(each) for each in arrays]
        # A device is waited for only on a recorded step.
        if not (step.recorded or all(map(tensors.on_host, arrays))):
            return
        measured.rows, measured.steps = measured.rows + batch.size, measured.steps + 1
        for position, tensor in enumerate(arrays):
            if "float" in tensors.dtype_name(tensor) and is_readable(tensor):
                kind = network, position, len(tensor.shape), min(tensor.shape[1:], default=1)
                if kind not in measured.scales:
                    normalize = scaling.normalization(batch.source.dataset)
                    measured.scales[kind] = Scales(step.mode, normalize)
                add = functools.partial(self._add, kind, position, measured.scales[kind])
                read_thinned(tensor, self._queue, add)

    def _add(self, kind: Hashable, position: int, scales: Scales, values: np.ndarray) -> None:
        scaling.add_batch(scales, Batch([values], [(position,)], 1))
        if scales.split != "train":
            self._news[kind] = scales
        else:
            self._trained = dict([*self._trained.items()][-_MOST_KINDS:]) | {kind: scales}
