"""Create and keep a capture for each group of networks that an automatic loop finds."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import paddle

from hapi_probe.bridge.operations.term_tracer import TermTracer
from hapi_probe.bridge.operations.terms import ADDITIONS
from hapi_probe.capture.dynamic import DynamicCapture
from hapi_probe.capture.samples.figures import Learned
from hapi_probe.capture.samples.loop_losses import LoopLosses
from hapi_probe.errors import UnknownNameError
from hapi_probe.loops.automatic import lazy_session
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.networks import BareTensors, Group
from hapi_probe.loops.automatic.step_metrics import of_output
from hapi_probe.step import Call, Step, TrainingSetup


class LoopCapture(DynamicCapture):
    """A `DynamicCapture` that also finds each step's loss and per-sample values.

    An unknown name in `layers` raises only in a training step: before that, the network that has
    the name may not have run yet.
    """

    def __init__(self, setup: TrainingSetup, lazy_session: LazySession, losses: LoopLosses) -> None:
        options = lazy_session.recorder.options
        if options.layers is None and isinstance(setup.network, BareTensors):
            options = dataclasses.replace(options, layers=[])
        super().__init__(setup, options, lazy_session.recorder)
        self._lazy_session, self.losses = lazy_session, losses

    def on_forward(self, step: Step, call: Call) -> None:
        super().on_forward(step, call)
        self.losses.on_forward(step, call)

    def on_before_backward(self, step: Step | None, losses: Sequence[paddle.Tensor]) -> None:
        self.losses.on_before_backward(losses)

    def close(self) -> None:
        self.losses.stop()
        super().close()

    def on_step_end(self, step: Step) -> None:
        self.losses.on_step_end(step)
        try:
            super().on_step_end(step)
        except UnknownNameError as error:
            if not self._lazy_session.knows_names:
                self._lazy_session.misspelt = error
                if step.mode == "train" and self._setup.optimizers:
                    raise
        else:
            if step.recorded:
                self._lazy_session.misspelt, self._lazy_session.knows_names = None, True


class Captures:
    """Keeps a capture for each recent group of networks, and another to evaluate it mid-step."""

    def __init__(self, lazy_session: LazySession) -> None:
        self._lazy_session, self._learned = lazy_session, Learned()
        self.tracer = TermTracer(lazy_session.recorder.fault)
        self.current: LoopLosses | None = None  # of the running step, or of the latest
        self._made: dict[tuple[Group, bool], tuple[TrainingSetup, LoopCapture]] = {}

    def of(
        self, group: Group, recent: Sequence[Group], interrupted: Group | None = None
    ) -> tuple[TrainingSetup, LoopCapture]:
        """Return the setup and capture for `group`'s next step, and close those of old groups."""
        if (key := (group, group is interrupted)) not in self._made:
            setup = TrainingSetup(group.network, group.optimizers)
            losses = LoopLosses(self._learned, self.tracer, self._lazy_session.recorder)
            self._made[key] = setup, LoopCapture(setup, self._lazy_session, losses)
            self._lazy_session.found(lazy_session.networks(group))
            self._lazy_session.found_optimizers(group)
            self.keep_only([*recent, interrupted])
        self.current = self._made[key][1].losses
        return self._made[key]

    def keep_only(self, groups: Sequence[Group | None]) -> None:
        """Close the captures of all groups except `groups`."""
        for old in [each for each in self._made if each[0] not in groups]:
            self._lazy_session.session.unfollow(self._made.pop(old)[1])

    def on_return(self, step: Step, call: Call, output: Any) -> None:
        losses = self.current
        own = losses.part.step if losses and losses.part else step
        if not (call.partial and call.frame):
            own.metrics.update(of_output(output, call.size))
        if losses is not None and own.keeps_samples:
            losses.on_return(step, call, output)

    def on_unseen_call(self) -> None:
        if self.current is not None:
            self.current.on_unseen_call()

    def has_figure(self, or_answers: bool) -> bool:
        return self.current is not None and self.current.has_figure(or_answers)

    def has_total(self) -> bool:
        """Return True if the running step has added a number from its outputs to another."""
        figures = self.current and self.current.figures
        terms = figures.trace.terms if figures else ()
        return any(one.is_number and one.has_output and one.name in ADDITIONS for one in terms)

    def clear(self) -> None:
        self._made, self.current = {}, None
