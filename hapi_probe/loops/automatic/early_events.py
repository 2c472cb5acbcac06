"""What a script does while no session is open, and one that opens later has to know."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from hapi_probe.causes.finder import CauseFinder
from hapi_probe.session.dispatch import Dispatcher
from hapi_probe.session.recorder import Recorder
from hapi_probe.step import Clock, TrainingSetup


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
        self.thread = threading.get_ident()
        self._rules: Dispatcher | None = None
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
            if self._rules is None:
                setup = TrainingSetup(args[0])
                finder = CauseFinder(setup, recorder.options, recorder)
                self._rules = Dispatcher([finder], setup, Clock(), recorder, finds_calls=False)
            self._rules.between(event, *args)

    def judge(self) -> None:
        """Only now, since a script may load a checkpoint again under other names."""
        rules, self._rules = self._rules, None
        if rules is not None:
            rules.close()
