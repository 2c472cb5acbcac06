"""Find the steps of a script that trains plain tensors, and calls no layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hapi_probe.bridge import training
from hapi_probe.bridge.outer_calls import OuterCall
from hapi_probe.loops.automatic.boundaries import Arrival, StepOwner
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import Loaders
from hapi_probe.loops.automatic.networks import BareTensors
from hapi_probe.step import Call


class BareTensorSteps:
    """Begins a step at the backward pass of an optimizer's loss, until a network is called."""

    def __init__(
        self,
        owner: StepOwner,
        lazy_session: LazySession,
        loaders: Loaders,
        failures: Failures,
        is_active: Callable[[], bool],
    ) -> None:
        self._owner, self._lazy_session, self._loaders = owner, lazy_session, loaders
        self._failures, self._is_active = failures, is_active
        self.network: BareTensors | None = None  # set at the first such step

    def open(self) -> None:
        training.preparers.append(self._before_event)

    def stop(self) -> None:
        training.preparers[:] = [each for each in training.preparers if each != self._before_event]

    def on_first_call(self) -> None:
        """Stop, and end any step of bare tensors, now that the script has called a network."""
        self.stop()
        if self.network is not None:
            self._owner.end_step()
            self._owner.groups.recent = []

    def _before_event(self, event: str, losses: Sequence[Any]) -> None:
        running = self._owner.open_step
        is_due = running is None or (running.counts.backward and not running.outcome.fetched)
        if not (losses and is_due and self._lazy_session.is_own_thread() and self._is_active()):
            return
        with self._failures, self._lazy_session.guarded("following a backward pass"):
            if self.network is None and not self._owner.groups.has_optimizer_for(losses):
                return
            self._owner.end_step()
            self.network = network = self.network or BareTensors()
            outer = OuterCall(network, Call(network, (), {}), ())
            if begun := self._owner.begin_step(arrival := Arrival.of(outer, self._loaders), None):
                begun.called(arrival)
