"""Where the model cannot be forked, as on a GPU, the first real step stands in for the trial."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import layers, nested
from hapi_probe.bridge.fields_in_use import FieldsInUse, FieldUses
from hapi_probe.bridge.hapi import ModelInputs
from hapi_probe.bridge.nested import Path
from hapi_probe.bridge.ranges import Range
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.datacheck.batch import Batch
from hapi_probe.datacheck.guard import DataGuard
from hapi_probe.datacheck.model_trial import ModelTrial, TrialResult
from hapi_probe.datacheck.problem import Problems
from hapi_probe.datacheck.read_ahead import id_extremes
from hapi_probe.datacheck.rules import first_step, loss
from hapi_probe.step import STEP_EVENTS, LoadedBatch, Step, StepListener, TrainingSetup

_MOST_CHECKED_STEPS = 64
_STEPS_AHEAD = 2  # a loop may fetch a batch one step before it uses it


class FirstStep(StepListener):
    """Watches the first step of each mode, and then judges the samples that were read ahead.

    On a device, where one bad index ends all work, that step's ids and labels are checked on the
    host before their kernels run. So are those of a later batch that holds other values than the
    checked steps have shown to be safe.
    """

    skips_when_quiet = STEP_EVENTS

    def __init__(self, setup: TrainingSetup, guard: DataGuard) -> None:
        self._setup, self._guard = setup, guard
        self._on_device = paddle.get_device() != "cpu"
        self._fields = FieldsInUse(setup.network, refuses=self._on_device)
        self._watcher = Watcher(self._hook_network)
        self._safe: dict[str, dict[Path, Range]] = {}  # for each mode that has had its first step
        self._outputs: list[Any] = []
        self._is_watching, self._steps_due, self._checked = False, 0, 0

    def wants(self, step: Step) -> bool:
        return self._steps_due > 0 or step.mode not in self._safe

    def on_batch(self, step: Step | None, batch: LoadedBatch) -> None:
        if (safe := self._safe.get(batch.mode)) and self._checked < _MOST_CHECKED_STEPS:
            for path, values in _extremes(batch).items():
                if path in safe and safe[path].outside(values).any():
                    self._steps_due = 1 if self._setup.model is not None else _STEPS_AHEAD

    def on_step_begin(self, step: Step) -> None:
        if self.wants(step):
            self._steps_due, self._checked = max(self._steps_due - 1, 0), self._checked + 1
            self._is_watching = True
            self._fields.start([] if step.batch is None else nested.fields(step.batch.value))
            self._watcher.start()

    def on_step_error(self, step: Step, error: BaseException) -> None:
        self.close()

    def on_step_end(self, step: Step) -> None:
        if not self._is_watching:
            return
        outputs, uses = self._outputs, self._fields.stop()
        self.close()
        is_first, safe = step.mode not in self._safe, self._safe.setdefault(step.mode, {})
        if (batch := step.batch) is None or batch.value is None:
            return
        if self._on_device:
            safe |= _widened(safe, batch) if uses.has_other_ranges else {}
            safe |= uses.ranges
        if is_first:
            self._judge(step, batch, uses, outputs)

    def close(self) -> None:
        self._is_watching, self._outputs = False, []
        self._watcher.stop()
        self._fields.stop()

    def _hook_network(self) -> None:
        for layer in layers.entry_points(self._setup.network):
            self._watcher.hooks.after(layer, self._returned)

    def _returned(self, layer: Any, inputs: Any, output: Any) -> None:
        self._outputs = nested.as_list(output)

    def _judge(self, step: Step, batch: LoadedBatch, uses: FieldUses, outputs: list[Any]) -> None:
        guard, model = self._guard, self._setup.model
        own = guard.monitor_of(batch.source, batch.mode)
        if model is not None and step.mode != "predict":
            feed, request = ModelInputs.of(model), own.request
            trial = ModelTrial(feed, request.split, lambda: None, forked=False)
            result = TrialResult(outputs=outputs, labels=list(step.labels))
            fed = Batch.of(batch.value, feed.inputs)
            tried = loss.TriedBatch(trial, request.explainer(), fed, result, True)
            guard.tell(Problems(request.rules.judge(tried)), request.split)
        # Only `fit` is known to treat the fields of its splits alike.
        is_fit = model is not None and guard.is_hapis_loop
        for monitor in guard.monitors() if is_fit else [own]:
            batches, monitor.read_ahead = monitor.read_ahead, []
            request = monitor.request
            shown = first_step.Shown(
                request.explainer(), batches, self._setup.network, uses, is_fit
            )
            looked_at = sum(len(batch.keys) for batch in batches)
            guard.tell(Problems(request.rules.judge(shown), looked_at), request.split)


def _extremes(batch: LoadedBatch) -> dict[Path, np.ndarray]:
    """A DataLoader's reader has looked at the batch, which may be on the device by now."""
    return id_extremes(batch.value) if batch.extremes is None else batch.extremes


def _widened(safe: dict[Path, Range], batch: LoadedBatch) -> dict[Path, Range]:
    """Return each field's safe range, with the values of a batch that has passed its check."""
    found = {}
    for path, values in _extremes(batch).items():
        low, size = int(values.min()), int(values.max()) + 1
        known = safe.get(path, Range(None, size, low=low))
        found[path] = Range(None, max(known.size, size), low=min(known.low, low))
    return found
