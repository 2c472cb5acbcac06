"""`profile=`: Paddle's profiler over a range of training steps."""

from __future__ import annotations

import warnings

from hapi_probe.bridge import profiler
from hapi_probe.errors import RecordingWarning, UnsupportedError
from hapi_probe.record import Note, Trace
from hapi_probe.step import Reporter, Step, TrainingSetup


class ProfileObserver:
    def __init__(self, steps: range, setup: TrainingSetup, reporter: Reporter) -> None:
        if (obstacle := profiler.obstacle()) is not None:
            raise UnsupportedError(f"`profile` cannot work: {obstacle}, or leave `profile` out.")
        self._steps, self._setup, self._reporter = steps, setup, reporter
        self._recording: profiler.Recording | None = None
        self._first = self._latest = -1

    def begin(self, step: Step) -> None:
        if step.mode != "train":
            if self._recording is not None:  # a validation pass belongs to no training step
                self._recording.end_step()
            return
        self._latest = step.number
        if step.number not in self._steps:
            return
        try:
            if self._first < 0:
                self._first = step.number
                self._recording = profiler.Recording(self._setup.optimizers)
            if self._recording is not None:
                # It lasts until the next one begins, and so holds the wait for the next batch.
                self._recording.begin_step(step.number)
        except Exception as error:
            self._reporter.fault("starting the profiler", error)

    def end(self, step: Step) -> None:
        if step.mode == "train" and step.number == self._steps[-1]:
            self._stop()

    def close(self) -> None:
        self._stop()
        if 0 <= self._latest < self._steps.start and not self._reporter.rank:
            message = (
                f"Training paused or ended after step {self._latest}, before "
                f"profile={self._steps} began, so it left no trace. Choose earlier steps."
            )
            self._reporter.emit(Note(message))
            warnings.warn(RecordingWarning(message), stacklevel=2)

    def _stop(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        worker, steps = f"rank{self._reporter.rank or 0}", f"steps_{self._first}-{self._latest}"
        try:
            trace = Trace(f"{worker}_time_{steps}.paddle_trace.json", recording.stop(self._first))
        except Exception as error:
            self._reporter.fault("saving the profiler's trace", error)
        else:
            self._reporter.emit(trace)
