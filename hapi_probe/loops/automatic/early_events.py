"""What a script does while no session is open, and one that opens later has to know."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from hapi_probe.errors import best_effort
from hapi_probe.rules.facts.loop import Progress
from hapi_probe.rules.facts.weights import StateLoaded
from hapi_probe.rules.runner import RuleSet
from hapi_probe.session.recorder import Recorder
from hapi_probe.trace.weights import state_loaded


class EarlyEvents:
    """A subscriber to `bridge.training`. A checkpoint is mostly loaded before the first step.

    An optimizer such as LBFGS runs that step inside its own update. The session, which opens in the
    middle of that, does not hear of its end, so `on_late_update` does.
    """

    hears_clearing = False

    def __init__(
        self,
        recorder: Recorder,
        is_alone: Callable[[], bool],
        on_late_update: Callable[[Any], None],
    ) -> None:
        self._recorder, self._is_alone, self._on_late_update = recorder, is_alone, on_late_update
        self.thread: int | None = threading.get_ident()
        self._loads: list[StateLoaded] = []
        self._began_alone = False

    def loss_scaled(self, scaler: Any, loss: Any) -> None: ...

    def before_backward(self, roots: Any) -> None: ...

    def between(self, event: str, *args: Any) -> None:
        recorder = self._recorder
        if event == "on_before_update":
            self._began_alone = self._is_alone()
        elif event == "on_after_update" and self._began_alone and not self._is_alone():
            self._on_late_update(*args)
        elif event == "on_state_loaded" and recorder.options.health and self._is_alone():
            with best_effort("reading a checkpoint's keys", recorder.check_fault):
                self._loads.append(state_loaded(id(args[0]), *args))

    def judge(self) -> None:
        """Report on the checkpoints. This is late because a script may retry with renamed keys."""
        loads, self._loads = self._loads, []
        if loads and not self._recorder.rank:
            RuleSet(self._recorder.runner).check(*loads, Progress(ended="call"))
