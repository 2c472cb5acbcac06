"""Activations and gradients that grow too large or too small."""

from __future__ import annotations

import collections

from hapi_probe.health.base import SeriesSummary, StepSummaries, Streak, Symptom, and_others, named
from hapi_probe.stats.summary import ACTIVE_RANGES

GROWTH = 1e3
HUGE_ACTIVATION = 1e6
FAINT_SPREAD = 1e-5
NO_SPREAD = 1e-8
VANISHING = 1e-7
HUGE_GRADIENT = 1e4
# A constant output may be a zero-initialised layer that has not been updated yet.
_CONSTANT_RECORDS, _CONSTANT_STEPS = 2, 40
_FEWEST_VALUES = 16
# An output's gradient is spread over the batch and all positions, so its sum has to be tiny too.
_VANISHING_SUM = 1e-3
_CONVERGED_SHARE = 0.05


class ExplodingActivations:
    """Outputs far larger than the first layer's were at the start."""

    def __init__(self) -> None:
        self._limit: float | None = None

    def __call__(self, summaries: StepSummaries) -> Symptom | None:
        if not (outputs := summaries.of["outputs"]):
            return None
        limit = self._limit
        if limit is None:
            limit = GROWTH * max(_size(outputs[0]), 1)  # the first layer has the scale of the data
            # From now on, outputs may grow towards large targets, which the first loss shows.
            self._limit = max(limit, summaries.loss or 0)
            limit = min(limit, HUGE_ACTIVATION)
        if not (found := [seen for seen in outputs if _size(seen) > limit]):
            return None
        entry, summary = found[0]
        evidence = (
            f"The outputs of {named(entry)} blew up to a mean magnitude of {summary.abs_mean:.3g}; "
            f"the limit for this run is {limit:.3g}.{and_others(len(found) - 1)}"
        )
        return Symptom(entry.name, summaries.step, evidence, ("saturated-units",))


def _size(seen: SeriesSummary) -> float:
    """The mean magnitude, unless that comes from a mask's large negative numbers."""
    return min(seen.summary.abs_mean, seen.summary.max)


class CollapsedActivations:
    """Outputs that are all but constant."""

    def __init__(self) -> None:
        self._waking: dict[str, bool] = {}  # began as a constant, and has not grown yet
        self._constant: dict[str, Streak] = collections.defaultdict(Streak)

    def __call__(self, summaries: StepSummaries) -> Symptom | None:
        outputs, found = summaries.of["outputs"], []
        recovers = False  # a later layer has a healthy spread again, as after a residual sum
        for entry, summary in reversed(outputs):
            if summary.count < _FEWEST_VALUES or entry.layer_class == "Softmax":
                continue
            if summary.std >= FAINT_SPREAD:
                recovers |= summary.std >= 10 * FAINT_SPREAD
                self._waking[entry.name] = False
                self._constant.pop(entry.name, None)
                continue
            waking = self._waking.setdefault(entry.name, summary.std == 0)
            # Taps and parts of an output are often constant by design; idle units have their rule.
            judged = entry.layer_class not in ("tap", *ACTIVE_RANGES) and ":" not in entry.name
            streak = self._constant[entry.name]
            learning = not summaries.rates or any(summaries.rates)
            if streak.note(summary.std == 0 and judged and learning, summaries.step):
                waited = summaries.step - streak.since >= (_CONSTANT_STEPS if waking else 0)
                if streak.count >= _CONSTANT_RECORDS and waited:
                    found.append((entry, summary, streak.since))
            elif summary.std and not waking and (summary.std < NO_SPREAD or not recovers):
                found.append((entry, summary, summaries.step))
        if not found:
            return None
        entry, summary, since = found[-1]
        evidence = (
            f"The outputs of {named(entry)} have a standard deviation of {summary.std:.3g}, so "
            f"they carry next to nothing.{and_others(len(found) - 1)}"
        )
        return Symptom(entry.name, since, evidence, ("dead-units", "stuck-weights"))


class VanishingGradients:
    """Gradients that fade on their way to the input, in a model that has not converged."""

    def __init__(self) -> None:
        self._first_loss: float | None = None
        self._waking: dict[str, bool] = {}  # began at zero, as below a zero-initialised head
        self._streak = Streak()
        self._count = 0

    def __call__(self, summaries: StepSummaries) -> Symptom | None:
        # A bias before BatchNorm, or of attention's keys, has no gradient in a healthy network.
        matrices = [seen for seen in summaries.of["weight_gradients"] if len(seen.entry.shape) > 1]
        if not (judged := matrices or summaries.of["gradients"]):
            return None
        self._count += 1
        if self._first_loss is None:
            self._first_loss = summaries.loss
        found = [seen for seen in judged if self._vanishes(seen)]
        # Vanishing spreads to the input. A side branch, such as attention's queries, may be faint.
        earliest = next((seen for seen in judged if seen.summary.abs_mean), None)
        spread = bool(found) and (found[0] is earliest or 2 * len(found) > len(judged))
        converged = abs(summaries.loss or 0) < _CONVERGED_SHARE * abs(self._first_loss or 0)
        if self._streak.note(spread and not converged, summaries.step) < min(self._count, 2):
            return None
        entry, summary = found[0]
        evidence = (
            f"The gradient of {named(entry)} has a mean magnitude of {summary.abs_mean:.3g}, "
            f"under {VANISHING:.0e}."
        )
        if len(found) > 1:
            evidence += (
                f"{and_others(len(found) - 1, 'other')[:-1]}, up to {named(found[-1].entry)}."
            )
        return Symptom(entry.name, self._streak.since, evidence, ("stuck-weights",))

    def _vanishes(self, seen: SeriesSummary) -> bool:
        entry, summary = seen
        # Over the values that are not zero: most rows of an embedding get no gradient.
        size = summary.abs_mean / (1 - summary.zero_share) if summary.zero_share < 1 else 0
        faint = size < VANISHING and (
            entry.kind != "gradients" or summary.abs_mean * summary.count < _VANISHING_SUM
        )
        waking = self._waking[entry.name] = self._waking.get(entry.name, size == 0) and faint
        return faint and size > 0 and not waking


def exploding_gradients(summaries: StepSummaries) -> Symptom | None:
    judged = summaries.of["weight_gradients"] + summaries.of["gradients"]
    if not (found := [seen for seen in judged if seen.summary.abs_mean > HUGE_GRADIENT]):
        return None
    entry, summary = max(found, key=lambda seen: seen.summary.abs_mean)
    evidence = (
        f"The gradient of {named(entry)} has a mean magnitude of {summary.abs_mean:.3g}, over "
        f"{HUGE_GRADIENT:.0e}.{and_others(len(found) - 1, 'other')}"
    )
    return Symptom(entry.name, summaries.step, evidence)
