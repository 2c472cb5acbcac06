"""Recognise an agent's acting between its updates, which is not a new evaluation each time."""

from __future__ import annotations

from hapi_probe.loops.automatic import script_loops
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.loaders import Origin
from hapi_probe.record import is_learning_rate

_MOST_ORIGINS = 256


class Acting:
    """Decides whether a step without a loader is an agent that chooses an action.

    Such a step has one sample and no loss or metric, and its loop also holds the training step. A
    validation of one sample at a time has a loop of its own.
    """

    def __init__(self) -> None:
        self._stacks: dict[Origin, script_loops.Stack] = {}
        self._trained: script_loops.Stack = []  # where the latest training step began

    def begins(self, origin: Origin) -> None:
        """Note where the script is, as a step begins without a loader."""
        if origin not in self._stacks and len(self._stacks) < _MOST_ORIGINS:
            self._stacks[origin] = script_loops.running_stack()

    def is_shown_by(self, outcome: ModeEvidence, mode: str) -> bool | None:
        """Return True if this step acts, or None if it may be a warm-up before any training.

        Pass each step that is stored, in order.
        """
        stack, step = self._stacks.get(outcome.origin, []), outcome.step
        if mode == "train":
            self._trained = stack
            return False
        if step.batch_size != 1 or not all(map(is_learning_rate, step.metrics)):
            return False
        if not self._trained:
            return None
        loop = script_loops.innermost_loop(stack)
        return loop is not None and loop.surrounds(self._trained)
