"""Dead and saturated units."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from hapi_probe.health.base import SeriesSummary, StepSummaries, Symptom, and_others, named

DEAD_BELOW = 0.01
SATURATED_BELOW = 0.2
# The fewer samples have been seen, the more units must be idle: (samples, share of the units).
_EVIDENCE = ((128, 0.5), (32, 2 / 3), (8, 0.95))
_WINDOW_SAMPLES = _EVIDENCE[0][0]
_NEARLY_ALL = 0.95
# A saturated output layer with a loss under this is confident and right.
_CONFIDENT_LOSS = 0.5


@dataclass(slots=True)
class _Window:
    """How often each unit was active since most of them were first seen idle."""

    active: np.ndarray
    since: int
    samples: int
    is_first: bool
    can_grow: bool = False


class _IdleUnits:
    """Activation layers of these classes, most of whose units are seldom active."""

    def __init__(self, classes: tuple[str, ...], below: float) -> None:
        self._classes, self._below = classes, below
        self._windows: dict[str, _Window] = {}

    def idle(self, summaries: StepSummaries) -> list[tuple[int, _Window, int]]:
        """For each layer with too many idle units: its place, its window and their number."""
        found = []
        for place, (entry, _) in enumerate(summaries.of["outputs"]):
            active = None if entry.digest is None else entry.digest.active
            if active is None or entry.layer_class not in self._classes:
                continue
            samples = summaries.batch_size or entry.shape[0]
            earlier = self._windows.get(entry.name)
            window = _Window(active * samples, summaries.step, samples, is_first=earlier is None)
            count = self._count(window)
            if earlier is not None and earlier.can_grow and earlier.active.shape == active.shape:
                earlier.is_first &= earlier.samples < _WINDOW_SAMPLES
                earlier.active += window.active
                earlier.samples += samples
                if 2 * (joint := self._count(earlier)) > len(active):
                    window, count = earlier, joint
            is_idle = count > _idle_limit(window.samples, len(active))
            is_young = 2 * count > len(active) and window.samples < _WINDOW_SAMPLES
            window.can_grow = is_idle or is_young
            self._windows[entry.name] = window
            if is_idle:
                found.append((place, window, count))
        return found

    def _count(self, window: _Window) -> int:
        return int(np.count_nonzero(window.active < self._below * window.samples))


def _idle_limit(samples: int, units: int) -> float:
    share = next((share for enough, share in _EVIDENCE if samples >= enough), math.inf)
    # By chance alone, half of a narrow layer's units can start on the wrong side.
    return max(share * units, units / 2 + 0.75 * math.sqrt(units))


class DeadUnits(_IdleUnits):
    """ReLUs that hardly ever fire."""

    def __init__(self) -> None:
        super().__init__(("ReLU", "ReLU6"), DEAD_BELOW)

    def __call__(self, summaries: StepSummaries) -> Symptom | None:
        if not (found := self.idle(summaries)):
            return None
        place, window, count = found[0]
        entry, units = summaries.of["outputs"][place].entry, len(window.active)
        evidence = (
            f"{count} of the {units} units of {named(entry)} were active under {DEAD_BELOW:.0%} "
            f"of the time, over {window.samples} samples.{and_others(len(found) - 1)}"
        )
        blocks = any(n >= _NEARLY_ALL * len(each.active) for _, each, n in found)
        explains = ("collapsed-activations", "vanishing-gradients", "stuck-weights")
        return Symptom(
            entry.name,
            window.since,
            evidence,
            explains if blocks else (),
            may_be_harmless=not blocks,
        )


class SaturatedUnits(_IdleUnits):
    """Tanh and sigmoid units that stay at their bounds."""

    def __init__(self) -> None:
        super().__init__(("Tanh", "Sigmoid", "Hardsigmoid"), SATURATED_BELOW)

    def __call__(self, summaries: StepSummaries) -> Symptom | None:
        outputs = summaries.of["outputs"]
        unlearnt = summaries.loss is None or summaries.loss > _CONFIDENT_LOSS
        found = [
            (place, window, count)
            for place, window, count in self.idle(summaries)
            if not _may_be_a_head(outputs, place) or (window.is_first and unlearnt)
        ]
        if not found:
            return None
        place, window, count = found[0]
        entry = outputs[place].entry
        evidence = (
            f"{count} of the {len(window.active)} units of {named(entry)} sat at the flat ends of "
            f"their range over {1 - SATURATED_BELOW:.0%} of the time, over {window.samples} "
            f"samples.{and_others(len(found) - 1)}"
        )
        explains = ("collapsed-activations", "stuck-weights")
        return Symptom(entry.name, window.since, evidence, explains)


def _may_be_a_head(outputs: list[SeriesSummary], place: int) -> bool:
    """The last of its container, as a probability, a gate or a generator's image is."""
    entry = outputs[place].entry
    if place == len(outputs) - 1 or entry.shape[entry.unit_axis] == 1:
        return True
    parent = entry.name.rpartition(".")[0]
    return bool(parent) and not outputs[place + 1].entry.name.startswith(f"{parent}.")
