"""The capture of a network that was found by watching."""

from __future__ import annotations

from hapi_probe.capture.dynamic import DynamicCapture
from hapi_probe.capture.loop_losses import LoopLosses
from hapi_probe.errors import UnknownNameError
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
