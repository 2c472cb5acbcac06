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
from hapi_probe.bridge.generators import Draws, may_draw_on_host
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.capture.step import Reporter, Step, Subject
from hapi_probe.clock import Clock
from hapi_probe.diagnose.inquest import CODE, Calls, Evidence, Verdict, investigate, untraced
from hapi_probe.errors import HealthError, HealthWarning, UnsupportedError
from hapi_probe.record import Note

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


class Sentry:
    """With `stop` it raises ahead of the update; otherwise it warns once in a run."""

    def __init__(self, subject: Subject, stop: bool, reporter: Reporter, clock: Clock) -> None:
        if stop:
            _check_that_it_can_stop(subject)
        self._subject, self._stop, self._reporter, self._clock = subject, stop, reporter, clock
        self._on_device = paddle.get_device() != "cpu"
        on_host = not subject.static and may_draw_on_host(subject.network)
        self._draws = functools.partial(Draws.now, self._on_device, on_host)
        self._evidence: Evidence | None = None
        self._thread = 0
        self._unread: collections.deque[tuple[str, int, dict[str, Any]]] = collections.deque()
        self._harmless: set[str] = set()
        self._statistics: list[Any] = []
        self._watch: updates.UpdateWatch | None = None
        self._looks_ahead = not subject.static and (stop or not self._on_device)
        if self._looks_ahead:
            self._statistics = rerun.running_statistics(subject.network)
            if stop:
                self._statistics += [b for b in subject.network.buffers() if b._is_initialized()]
            self._watch = updates.UpdateWatch(subject.optimizers, self._on_loss, self._on_update)

    def begin(self, step: Step) -> None:
        self._evidence = None
        if step.mode == "predict" or self._is_silent():
            return
        draws, statistics = None, []
        if self._subject.model is None:
            step.calls = Calls(self._draws)
        elif not self._subject.static:
            draws = self._draws()
        if self._watch is not None:
            self._watch.scaled = False
            if self._statistics and step.mode == "train":
                statistics = rerun.copies(self._statistics)
        self._evidence, self._thread = Evidence(step, draws, statistics), threading.get_ident()

    def end(self, step: Step) -> None:
        evidence, self._evidence = self._evidence, None
        if evidence is None:
            return
        if evidence.losses or (evidence.loss is not None and not evidence.updated):
            # No update followed the backward pass, as when gradients are accumulated.
            self._look_at_gradients(evidence, self._subject.optimizers)
        if evidence.verdict is None:
            self._look_at_metrics(evidence)
        if evidence.verdict is not None:
            self._announce(evidence.verdict, evidence)

    def close(self) -> None:
        self._evidence = None
        if self._watch is not None:
            self._watch.remove()
        try:
            transfer = Transfer()
            for _, _, metrics in self._unread:
                transfer.add_metrics(metrics)
            transfer.run()
        except Exception as error:
            self._reporter.fault("reading the last losses", error)
        if (verdict := self._look_at_earlier_metrics()) is not None:
            self._announce(verdict, None)

    def _running(self) -> Evidence | None:
        evidence = self._evidence
        return evidence if evidence and threading.get_ident() == self._thread else None

    def _on_loss(self, loss: Any) -> None:
        evidence = self._running()
        if evidence is None or evidence.verdict is not None:
            return
        started = time.perf_counter()
        evidence.updated = False
        if self._on_device:
            evidence.losses.append(loss.detach())  # read along with the gradients
        else:
            self._look_at_loss(evidence, loss)
            if evidence.verdict is not None and not self._stop:
                self._announce(evidence.verdict, evidence)
        self._clock.probe += time.perf_counter() - started

    def _on_update(self, optimizer: Any) -> None:
        if (evidence := self._running()) is None:
            return
        started = time.perf_counter()
        try:
            self._look_at_gradients(evidence, [optimizer])
            evidence.updated = True
            if evidence.verdict is not None:
                self._announce(evidence.verdict, evidence)
        finally:
            self._clock.probe += time.perf_counter() - started

    def _look_at_loss(self, evidence: Evidence, loss: Any) -> None:
        try:
            evidence.loss = updates.mean_of(loss)
        except Exception as error:
            return self._reporter.fault("reading the loss", error)
        if not math.isfinite(evidence.loss):
            evidence.verdict = self._investigate(evidence)

    def _look_at_gradients(self, evidence: Evidence, optimizers: Sequence[Any]) -> None:
        losses, evidence.losses = evidence.losses, []
        if evidence.verdict is not None or self._watch is None:
            return
        try:
            # A scaler skips the update that overflows.
            groups = [] if self._watch.scaled else list(map(updates.trained_by, optimizers))
            if self._stop or evidence.step.recorded:
                fine = updates.all_finite(losses, [p for group in groups for p in group])
            else:
                fine = all(map(updates.glance_is_finite, groups))
            if fine:
                return
            skipped = any(updates.will_skip(optimizer) for optimizer in optimizers)
        except Exception as error:
            return self._reporter.fault("checking the gradients", error)
        for loss in losses:
            if evidence.verdict is None:
                self._look_at_loss(evidence, loss)
        if evidence.verdict is None and not skipped:
            evidence.verdict = self._investigate(evidence, of_gradient=True)

    def _look_at_metrics(self, evidence: Evidence) -> None:
        step = evidence.step
        if self._unread and (verdict := self._look_at_earlier_metrics()) is not None:
            evidence.verdict = verdict
            return
        for name, value in step.metrics.items():
            if not isinstance(value, float):
                if not self._stop:
                    return self._unread.append((step.mode, step.number, step.metrics))
                value = updates.mean_of(value) if _names_a_loss(name) else 0.0
            if not math.isfinite(value) and name not in self._harmless:
                evidence.loss = value
                evidence.verdict = self._judge_metric(evidence, name)
                if evidence.verdict is not None:
                    return

    def _judge_metric(self, evidence: Evidence, name: str) -> Verdict | None:
        """A metric by any name may be the loss, or a precision of 0/0 that harms nobody."""
        step, subject, is_loss = evidence.step, self._subject, _names_a_loss(name)
        if subject.static and is_loss:
            return untraced(step.mode, step.number, evidence.loss, _STATIC)
        if is_loss or not (subject.static or subject.model):
            late = step.mode == "train" and (evidence.updated or not self._looks_ahead)
            verdict = self._investigate(evidence, late=late)
            if is_loss or verdict.kind not in ("loss", "unknown"):
                return verdict
        self._harmless.add(name)
        return None

    def _look_at_earlier_metrics(self) -> Verdict | None:
        """Those that were left on a device, once the session has fetched them."""
        while self._unread and all(isinstance(v, float) for v in self._unread[0][2].values()):
            mode, number, metrics = self._unread.popleft()
            for name, value in metrics.items():
                if _names_a_loss(name) and not math.isfinite(value):
                    self._unread.clear()
                    return untraced(mode, number, value, _STATIC if self._subject.static else _GONE)
        return None

    def _investigate(
        self, evidence: Evidence, of_gradient: bool = False, late: bool = False
    ) -> Verdict:
        running, self._evidence = self._evidence, None  # the passes ahead are not the step's
        try:
            return investigate(
                self._subject, evidence, self._reporter, of_gradient=of_gradient, late=late
            )
        finally:
            self._evidence = running

    def _announce(self, verdict: Verdict, evidence: Evidence | None) -> None:
        reporter, finding = self._reporter, verdict.finding
        self._evidence = None
        self._unread.clear()
        _reported[reporter] = self._run_id()
        if verdict.elsewhere:
            reporter.emit(Note(f"Rank {reporter.rank}: {' '.join(finding.message.split())}"))
        else:
            reporter.emit(finding)
            if verdict.bundle is not None:
                reporter.emit(verdict.bundle)
        if self._stop and evidence is not None:
            self._undo(evidence)
            raise HealthError(finding.message, finding=finding, rank=reporter.rank)
        if not verdict.elsewhere:
            rank = "" if reporter.rank is None else f"rank {reporter.rank}: "
            warnings.warn(HealthWarning(rank + finding.message, code=CODE), stacklevel=2)

    def _undo(self, evidence: Evidence) -> None:
        """Leave a model that can be saved, or trained on with the next batch."""
        rerun.put(evidence.statistics)
        if evidence.step.mode == "train":
            self._subject.network.clear_gradients()
            for optimizer in self._subject.optimizers:
                optimizer.clear_grad()
        metrics = evidence.step.metrics
        if evidence.loss is not None and not any(map(_names_a_loss, metrics)):
            metrics["loss"] = evidence.loss

    def _is_silent(self) -> bool:
        return not self._stop and _reported.get(self._reporter, "") == self._run_id()

    def _run_id(self) -> str | None:
        root = getattr(self._reporter, "root", None)
        return None if root is None else root["id"]


def _names_a_loss(name: str) -> bool:
    return "loss" in name.lower() or "cost" in name.lower()


def _check_that_it_can_stop(subject: Subject) -> None:
    if subject.static:
        raise UnsupportedError(
            'health="stop" cannot work in static mode, where one run of the program computes the '
            'loss and updates the weights. Use health="warn", or dynamic mode.'
        )
    if subject.model is None and not subject.optimizers:
        raise UnsupportedError(
            'health="stop" checks each step ahead of the optimizer, and none is attached. '
            'Use probe.attach(network, optimizer), or health="warn".'
        )
