"""The listener that runs the training rules."""

from __future__ import annotations

from hapi_probe.options import Options
from hapi_probe.step import Reporter, StepListener, TrainingSetup

CAUSE_CODES: tuple[str, ...] = ()


class CauseFinder(StepListener):
    """Passes the events on to the rules that are still looking, and reports what they find."""

    def __init__(self, setup: TrainingSetup, options: Options, reporter: Reporter) -> None:
        self._setup, self._options, self._reporter = setup, options, reporter
