"""Recognise an agent's acting between its updates, which is not a new evaluation each time."""

from __future__ import annotations

from hapi_probe.loops.automatic import script_loops
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.loaders import Origin
from hapi_probe.record import is_learning_rate

_MOST_ORIGINS = 256


def is_acting(rows: int | None, trained_rows: int | None) -> bool:
    """Return True if a call has far fewer rows than are trained on, as when an agent acts."""
    return 0 < 3 * (rows or 0) < (trained_rows or 0)


class Acting:
    """Tells whether a step without a loader acts: on few rows, with no figure, in training's loop.

    A validation of one sample at a time has a loop of its own, and one of a few rows is rare.
    """

    def __init__(self) -> None:
        self._stacks: dict[Origin, script_loops.Stack] = {}
        self._trained: script_loops.Stack = []  # where the latest training step began
        self._trained_rows = 0
        self._updates = 0  # training steps since the latest step of another mode

    def begins(self, origin: Origin) -> None:
        """Note where the script is, as a step begins without a loader."""
        if origin not in self._stacks and len(self._stacks) < _MOST_ORIGINS:
            self._stacks[origin] = script_loops.running_stack()

    def is_shown_by(self, outcome: ModeEvidence, mode: str) -> bool:
        """Return True if this step acts. Pass each step that is stored, in order."""
        stack, step = self._stacks.get(outcome.origin, []), outcome.step
        if mode == "train":
            self._trained, self._trained_rows = stack, step.batch_size
            self._updates += 1
            return False
        is_rare, self._updates = self._updates > 1 and step.batch_size > 1, 0
        has_figure = not all(map(is_learning_rate, step.metrics))
        if is_rare or has_figure or not is_acting(step.batch_size, self._trained_rows):
            return False
        loop = script_loops.innermost_loop(stack)
        return loop is not None and loop.surrounds(self._trained)
