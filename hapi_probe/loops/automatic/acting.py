"""Recognise an agent's acting between its updates, which is not a new evaluation each time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hapi_probe.bridge import tensors
from hapi_probe.datacheck.fields import fingerprint
from hapi_probe.loops.automatic import script_loops
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.loaders import Origin
from hapi_probe.record import is_learning_rate

_MOST_ORIGINS = 256
_MOST_COMPARED, _MOST_VALUES = 16, 1 << 20  # reading an input waits for its device


@dataclass
class _Place:
    """What is known of the steps that begin at one place in the script."""

    stack: script_loops.Stack
    steps: int = 0  # that have begun
    latest: tuple[int, bytes] | None = None  # its number of training steps, and its input's hash
    has_new_inputs: bool = False  # two steps had different inputs, and one training step at most


class Acting:
    """Decides whether a step without a loader is an agent that chooses an action.

    Such a step has no loss or metric, and its loop also holds the training step. It has one sample,
    or else fewer than training has, and new ones for each training step. A validation has a loop of
    its own, or the same samples each time.
    """

    def __init__(self) -> None:
        self._places: dict[Origin, _Place] = {}
        self._trained: script_loops.Stack = []  # where the latest training step began
        self._trained_rows = 0

    def begins(self, origin: Origin, inputs: Sequence[Any], training_steps: int) -> None:
        """Note where the script is, as a step begins without a loader. `inputs` may be empty."""
        if (place := self._places.get(origin)) is None:
            if len(self._places) >= _MOST_ORIGINS:
                return
            place = self._places[origin] = _Place(script_loops.running_stack())
        place.steps += 1
        if not inputs or place.has_new_inputs or place.steps > _MOST_COMPARED:
            return
        if (tensors.first_length(inputs) or 0) > 1 and tensors.count_of(inputs[0]) <= _MOST_VALUES:
            earlier, place.latest = place.latest, (training_steps, fingerprint(inputs[0]))
            if earlier is not None and training_steps - earlier[0] <= 1:
                place.has_new_inputs = place.latest[1] != earlier[1]

    def is_shown_by(self, outcome: ModeEvidence, mode: str) -> bool | None:
        """Return True if this step acts, or None if it may, as in a warm-up before any training.

        Pass each step that is stored, in order.
        """
        place, step = self._places.get(outcome.origin) or _Place([]), outcome.step
        if mode == "train":
            self._trained, self._trained_rows = place.stack, step.batch_size
            return False
        if not all(map(is_learning_rate, step.metrics)):
            return False
        is_sure = step.batch_size == 1 or place.has_new_inputs
        if not (is_sure or (place.latest and place.steps <= _MOST_COMPARED)):
            return False
        if not self._trained:
            return None
        loop = script_loops.innermost_loop(place.stack)
        is_few = step.batch_size == 1 or step.batch_size < self._trained_rows
        if not (is_few and loop is not None and loop.surrounds(self._trained)):
            return False
        return is_sure or None
