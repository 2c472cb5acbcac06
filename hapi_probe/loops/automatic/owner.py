"""`StepOwner`, through which the helpers of `DynamicSteps` use it without importing it."""

from __future__ import annotations

from typing import Any, Protocol

from hapi_probe.bridge.outer_calls import OuterCall
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.loaders import Fetched
from hapi_probe.loops.automatic.networks import Groups
from hapi_probe.loops.automatic.step_metrics import Objectives
from hapi_probe.step import Call


class StepOwner(Protocol):
    """The part of `DynamicSteps` that its helpers use."""

    open_step: OpenStep | None
    groups: Groups
    objectives: Objectives
    saw_a_call: bool

    def begin_step(self, arrival: Arrival, fetched: Fetched | None) -> OpenStep | None: ...

    def add_call(self, outer: OuterCall) -> None: ...

    def on_return(self, call: Call, output: Any) -> None: ...

    def end_step(self) -> None: ...

    def end_call(self) -> None: ...
