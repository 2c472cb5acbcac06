"""Notice the first non-finite loss or gradient, at next to no cost to a healthy step."""

from __future__ import annotations

import collections
import functools
import math
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from hapi_probe.bridge import rerun, updates
from hapi_probe.bridge.rng import RngState, may_draw_on_host
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.errors import HealthError, HealthWarning, UnsupportedError
from hapi_probe.nonfinite.investigate import (
    CODE,
    Calls,
    Diagnosis,
    StepState,
    investigate,
    untraced,
)
from hapi_probe.record import Note
from hapi_probe.session.clock import Clock
from hapi_probe.step import Reporter, Step, TrainingSetup

_STATIC = (
    "In static mode only the logged loss is known. Run the network in dynamic mode to find the "
    "layer and the samples."
)
_GONE = (
    "The loss stayed on the device until after the update, and its batch is gone: "
    'health="stop" finds the layer and the samples.'
)
# The run in which each Probe has reported, which outlasts a call of `fit`.
_reported: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


class NonFiniteDetector:
    """With `stop` it raises ahead of the update; otherwise it warns once in a run."""

    def __init__(self, setup: TrainingSetup, stop: bool, reporter: Reporter, clock: Clock) -> None:
        if stop:
            _check_that_it_can_stop(setup)
        self._setup, self._stop, self._reporter, self._clock = setup, stop, reporter, clock
        self._on_device = paddle.get_device() != "cpu"
        on_host = not setup.static and may_draw_on_host(setup.network)
        self._rng = functools.partial(RngState.now, self._on_device, on_host)
        self._state: StepState | None = None
        self._thread = 0
        self._unread: collections.deque[tuple[str, int, dict[str, Any]]] = collections.deque()
        self._harmless: set[str] = set()
        self._statistics: list[Any] = []
        self._watch: updates.UpdateWatch | None = None
        self._looks_ahead = not setup.static and (stop or not self._on_device)
        if self._looks_ahead:
            self._statistics = rerun.running_statistics(setup.network)
            if stop:
                self._statistics += [b for b in setup.network.buffers() if b._is_initialized()]
            self._watch = updates.UpdateWatch(setup.optimizers, self._on_loss, self._on_update)

    def begin(self, step: Step) -> None:
        self._state = None
        if step.mode == "predict" or self._is_silent():
            return
        rng, statistics = None, []
        if self._setup.model is None:
            step.calls = Calls(self._rng)
        elif not self._setup.static:
            rng = self._rng()
        if self._watch is not None:
            self._watch.scaled = False
            if self._statistics and step.mode == "train":
                statistics = rerun.copies(self._statistics)
        self._state, self._thread = StepState(step, rng, statistics), threading.get_ident()

    def end(self, step: Step) -> None:
        state, self._state = self._state, None
        if state is None:
            return
        if state.losses or (state.loss is not None and not state.updated):
            # No update followed the backward pass, as when gradients are accumulated.
            self._look_at_gradients(state, self._setup.optimizers)
        if state.diagnosis is None:
            self._look_at_metrics(state)
        if state.diagnosis is not None:
            self._announce(state.diagnosis, state)

    def close(self) -> None:
        self._state = None
        if self._watch is not None:
            self._watch.remove()
        try:
            transfer = Transfer()
            for _, _, metrics in self._unread:
                transfer.add_metrics(metrics)
            transfer.run()
        except Exception as error:
            self._reporter.fault("reading the last losses", error)
        if (diagnosis := self._look_at_earlier_metrics()) is not None:
            self._announce(diagnosis, None)

    def _running(self) -> StepState | None:
        state = self._state
        return state if state and threading.get_ident() == self._thread else None

    def _on_loss(self, loss: Any) -> None:
        state = self._running()
        if state is None or state.diagnosis is not None:
            return
        started = time.perf_counter()
        state.updated = False
        if self._on_device:
            state.losses.append(loss.detach())  # read along with the gradients
        else:
            self._look_at_loss(state, loss)
            if state.diagnosis is not None and not self._stop:
                self._announce(state.diagnosis, state)
        self._clock.probe += time.perf_counter() - started

    def _on_update(self, optimizer: Any) -> None:
        if (state := self._running()) is None:
            return
        started = time.perf_counter()
        try:
            self._look_at_gradients(state, [optimizer])
            state.updated = True
            if state.diagnosis is not None:
                self._announce(state.diagnosis, state)
        finally:
            self._clock.probe += time.perf_counter() - started

    def _look_at_loss(self, state: StepState, loss: Any) -> None:
        try:
            state.loss = updates.mean_of(loss)
        except Exception as error:
            return self._reporter.fault("reading the loss", error)
        if not math.isfinite(state.loss):
            state.diagnosis = self._investigate(state)

    def _look_at_gradients(self, state: StepState, optimizers: Sequence[Any]) -> None:
        losses, state.losses = state.losses, []
        if state.diagnosis is not None or self._watch is None:
            return
        try:
            # A scaler skips the update that overflows.
            groups = [] if self._watch.scaled else list(map(updates.trained_by, optimizers))
            if self._stop or state.step.recorded:
                fine = updates.all_finite(losses, [p for group in groups for p in group])
            else:
                fine = all(map(updates.first_gradient_is_finite, groups))
            if fine:
                return
            skipped = any(updates.will_skip(optimizer) for optimizer in optimizers)
        except Exception as error:
            return self._reporter.fault("checking the gradients", error)
        for loss in losses:
            if state.diagnosis is None:
                self._look_at_loss(state, loss)
        if state.diagnosis is None and not skipped:
            state.diagnosis = self._investigate(state, of_gradient=True)

    def _look_at_metrics(self, state: StepState) -> None:
        step = state.step
        if self._unread and (diagnosis := self._look_at_earlier_metrics()) is not None:
            state.diagnosis = diagnosis
            return
        for name, value in step.metrics.items():
            if not isinstance(value, float):
                if not self._stop:
                    return self._unread.append((step.mode, step.number, step.metrics))
                value = updates.mean_of(value) if _names_a_loss(name) else 0.0
            if not math.isfinite(value) and name not in self._harmless:
                state.loss = value
                state.diagnosis = self._judge_metric(state, name)
                if state.diagnosis is not None:
                    return

    def _judge_metric(self, state: StepState, name: str) -> Diagnosis | None:
        """A metric by any name may be the loss, or a precision of 0/0 that harms nobody."""
        step, setup, is_loss = state.step, self._setup, _names_a_loss(name)
        if setup.static and is_loss:
            return untraced(step.mode, step.number, state.loss, _STATIC)
        if is_loss or not (setup.static or setup.model):
            late = step.mode == "train" and (state.updated or not self._looks_ahead)
            diagnosis = self._investigate(state, late=late)
            if is_loss or diagnosis.kind not in ("loss", "unknown"):
                return diagnosis
        self._harmless.add(name)
        return None

    def _look_at_earlier_metrics(self) -> Diagnosis | None:
        """Those that were left on a device, once the session has fetched them."""
        while self._unread and all(isinstance(v, float) for v in self._unread[0][2].values()):
            mode, number, metrics = self._unread.popleft()
            for name, value in metrics.items():
                if _names_a_loss(name) and not math.isfinite(value):
                    self._unread.clear()
                    return untraced(mode, number, value, _STATIC if self._setup.static else _GONE)
        return None

    def _investigate(
        self, state: StepState, of_gradient: bool = False, late: bool = False
    ) -> Diagnosis:
        running, self._state = self._state, None  # the passes ahead are not the step's
        try:
            return investigate(
                self._setup, state, self._reporter, of_gradient=of_gradient, late=late
            )
        finally:
            self._state = running

    def _announce(self, diagnosis: Diagnosis, state: StepState | None) -> None:
        reporter, finding = self._reporter, diagnosis.finding
        self._state = None
        self._unread.clear()
        _reported[reporter] = self._run_id()
        if diagnosis.elsewhere:
            reporter.emit(Note(f"Rank {reporter.rank}: {' '.join(finding.message.split())}"))
        else:
            reporter.emit(finding)
            if diagnosis.bundle is not None:
                reporter.emit(diagnosis.bundle)
        if self._stop and state is not None:
            self._undo(state)
            raise HealthError(finding.message, finding=finding, rank=reporter.rank)
        if not diagnosis.elsewhere:
            rank = "" if reporter.rank is None else f"rank {reporter.rank}: "
            warnings.warn(HealthWarning(rank + finding.message, code=CODE), stacklevel=2)

    def _undo(self, state: StepState) -> None:
        """Leave a model that can be saved, or trained on with the next batch."""
        rerun.put(state.statistics)
        if state.step.mode == "train":
            self._setup.network.clear_gradients()
            for optimizer in self._setup.optimizers:
                optimizer.clear_grad()
        metrics = state.step.metrics
        if state.loss is not None and not any(map(_names_a_loss, metrics)):
            metrics["loss"] = state.loss

    def _is_silent(self) -> bool:
        return not self._stop and _reported.get(self._reporter, "") == self._run_id()

    def _run_id(self) -> str | None:
        root = getattr(self._reporter, "root", None)
        return None if root is None else root["id"]


def _names_a_loss(name: str) -> bool:
    return "loss" in name.lower() or "cost" in name.lower()


def _check_that_it_can_stop(setup: TrainingSetup) -> None:
    if setup.static:
        raise UnsupportedError(
            'health="stop" cannot work in static mode, where one run of the program computes the '
            'loss and updates the weights. Use health="warn", or dynamic mode.'
        )
    if setup.model is None and not setup.optimizers:
        raise UnsupportedError(
            'health="stop" checks each step ahead of the optimizer, and none is attached. '
            'Use probe.attach(network, optimizer), or health="warn".'
        )
