"""Set a training step aside while an evaluation runs before its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hapi_probe.bridge import graph, training
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.figure_owners import FigureOwners
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.owner import StepOwner
from hapi_probe.loops.automatic.pending import PendingSteps


class Interruption:
    """Holds the training `step` that an evaluation has interrupted, if any, and resumes it."""

    def __init__(
        self,
        owner: StepOwner,
        lazy_session: LazySession,
        pending: PendingSteps,
        captures: Captures,
        figure_owners: FigureOwners,
        failures: Failures,
        is_active: Callable[[], bool],
    ) -> None:
        self._owner, self._lazy_session, self._pending = owner, lazy_session, pending
        self._captures, self._figure_owners = captures, figure_owners
        self._failures, self._is_active = failures, is_active
        self.step: OpenStep | None = None
        self._resume_listeners: Callable[[], None] | None = None

    def begin(self, running: OpenStep) -> None:
        """Interrupt the `running` training step, so that an evaluation can run."""
        session, outcome = self._lazy_session.session, running.outcome
        self._figure_owners.set_aside(running)
        running.let_go_of_outputs()
        outcome.add_seconds(session.clock.lap())
        self._resume_listeners = session.steps.set_aside()
        self._owner.open_step, self.step, self._pending.interrupted = None, running, outcome
        training.preparers.append(self._before_event)

    def resume(self) -> None:
        """End the evaluation's step, and continue the training step that it interrupted."""
        try:
            self._owner.end_step()
        finally:
            if (step := self.step) is not None and (resume := self._resume_listeners) is not None:
                self.stop()
                self.step = self._resume_listeners = self._pending.interrupted = None
                self._owner.open_step, self._pending.latest = step, step.outcome.stored
                self._lazy_session.follow(*self._captures.of(step.group, self._owner.groups.recent))
                self._figure_owners.resume()
                resume()

    def stop(self) -> None:
        training.preparers[:] = [each for each in training.preparers if each != self._before_event]

    def _before_event(self, event: str, losses: Sequence[Any]) -> None:
        """Resume the interrupted step before a backward pass, an update or a clear.

        The step stays interrupted if the event belongs to the evaluation, as in an adversarial
        attack.
        """
        if not (self._lazy_session.is_own_thread() and self._is_active()):
            return
        with self._failures, self._lazy_session.guarded("going on with a step"):
            if (
                (inner := self._owner.open_step) is None
                or event == "update"
                or not (
                    graph.comes_from(losses, inner.outputs) if losses else inner.counts.backward
                )
            ):
                self.resume()
