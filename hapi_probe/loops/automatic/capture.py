"""The captures of the networks that were found by watching."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hapi_probe.capture.dynamic import DynamicCapture
from hapi_probe.capture.loop_losses import LoopLosses
from hapi_probe.errors import UnknownNameError
from hapi_probe.loops.automatic import found
from hapi_probe.loops.automatic.networks import Group
from hapi_probe.loops.automatic.recording import Recording
from hapi_probe.step import Call, Step, TrainingSetup


class LoopCapture(DynamicCapture):
    """Also finds an evaluation's loss.

    It refuses an unknown name only in training: before that, its network may be still to come.
    """

    def __init__(self, setup: TrainingSetup, recording: Recording) -> None:
        super().__init__(setup, recording.recorder.options, recording.recorder)
        self._recording, self._losses = recording, LoopLosses(setup, recording.recorder)

    def on_forward(self, step: Step, call: Call) -> None:
        super().on_forward(step, call)
        self._losses.on_forward(step, call)

    def on_return(self, step: Step, call: Call, output: Any) -> None:
        pass

    def close(self) -> None:
        self._losses.stop()
        super().close()

    def on_step_end(self, step: Step) -> None:
        self._losses.on_step_end(step)
        try:
            super().on_step_end(step)
        except UnknownNameError as error:
            if not self._recording.knows_names:
                self._recording.misspelt = error
                if step.mode == "train" and self._setup.optimizers:
                    raise
        else:
            if step.recorded:
                self._recording.misspelt, self._recording.knows_names = None, True


class Captures:
    """Keeps a capture for each recent group of networks, and another to evaluate it mid-step."""

    current: LoopCapture

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._made: dict[tuple[Group, bool], tuple[TrainingSetup, LoopCapture]] = {}

    def of(
        self, group: Group, recent: Sequence[Group], interrupted: Group | None = None
    ) -> tuple[TrainingSetup, LoopCapture]:
        """Return what records the group's next step, and let go of the groups that are over."""
        if (key := (group, group is interrupted)) not in self._made:
            setup = TrainingSetup(group.network, group.optimizers)
            self._made[key] = setup, LoopCapture(setup, self._recording)
            self._recording.found([*found.networks(group), *found.optimizers(group)])
            for old in [each for each in self._made if each[0] not in (*recent, interrupted)]:
                self._recording.session.unfollow(self._made.pop(old)[1])
        self.current = self._made[key][1]
        return self._made[key]

    def clear(self) -> None:
        self._made.clear()
        vars(self).pop("current", None)
