"""Health rules: from the summaries of recorded training steps to findings."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from hapi_probe.errors import OnFault, best_effort
from hapi_probe.health import scales
from hapi_probe.health.base import StepSummaries, Symptom
from hapi_probe.health.hidden_nan import hidden_nan
from hapi_probe.health.progress import Progress
from hapi_probe.health.units import DeadUnits, SaturatedUnits
from hapi_probe.health.weights import StuckWeights
from hapi_probe.record import NON_FINITE, Finding, StepRecord

Rule = Callable[[StepSummaries], Symptom | None]


class _Row(NamedTuple):
    """A line of the table: what makes a rule for one run, and the fix that its finding offers."""

    make: Callable[[], Rule]
    remedy: str


# Causes come before the faults that they can bring about.
RULES = {
    "exploding-activations": _Row(
        scales.ExplodingActivations,
        "lower the learning rate, initialise with smaller weights, or add normalisation.",
    ),
    "dead-units": _Row(
        DeadUnits,
        "lower the learning rate, check the bias before it and the scale of the inputs, or use "
        "LeakyReLU or GELU.",
    ),
    "saturated-units": _Row(
        SaturatedUnits,
        "scale the inputs, initialise with smaller weights, or normalise before this layer.",
    ),
    "collapsed-activations": _Row(
        scales.CollapsedActivations,
        "initialise with larger weights (Kaiming or Xavier), lower the weight decay, or add "
        "normalisation.",
    ),
    "exploding-gradients": _Row(
        lambda: scales.exploding_gradients,
        "clip the gradients, lower the learning rate, or scale the inputs and the targets.",
    ),
    "vanishing-gradients": _Row(
        scales.VanishingGradients,
        "use ReLU in place of sigmoid or tanh, add residual connections or normalisation, or "
        "initialise with larger weights.",
    ),
    "stuck-weights": _Row(
        StuckWeights,
        "give it to the optimizer, check the learning rate, and look for a `detach` between it "
        "and the loss. If it is meant to stay, set `stop_gradient`.",
    ),
}
HEALTH_CODES = tuple(RULES)
_STEPS_TO_LEARN = 200
_EXPLODING = ("exploding-activations", "exploding-gradients", "saturated-units")
_STILL = ("stuck-weights", "vanishing-gradients")
# For a cause that is found elsewhere, the rules here that would only tell of its symptoms.
_SYMPTOMS = {
    "activation-twice": (*_EXPLODING, "vanishing-gradients"),
    "gradients-discarded": (*_STILL, "collapsed-activations"),
    "gradients-not-cleared": HEALTH_CODES,
    "graph-cut": _STILL,
    "learning-rate-gone": _STILL,
    "not-in-optimizer": (*_STILL, "exploding-gradients"),
    "one-class-only": HEALTH_CODES,
    "optimizer-not-stepped": (*_STILL, "exploding-gradients"),
    "scheduler-not-stepped": _STILL,
    "softmax-axis": (*_STILL, "collapsed-activations"),
}


class HealthMonitor:
    """Runs the rules on each recorded training step. Each rule is reported once."""

    def __init__(
        self, ignore: Collection[str] = (), found_codes: Callable[[], set[str]] = set
    ) -> None:
        self._ignore, self._found_codes = ignore, found_codes
        self._hidden: Finding | None = None
        self.progress = Progress()
        self._doubtful: dict[str, Symptom] = {}  # as first seen, while they may yet prove harmless
        self.reported: tuple[str, ...] = ()  # also those that are ignored
        self._rules = {code: check.make() for code, check in RULES.items()}

    def on_cause(self, finding: Finding) -> None:
        for code in _SYMPTOMS.get(finding.code, ()):
            self._rules.pop(code, None)
            self._doubtful.pop(code, None)

    def observe(self, record: StepRecord, on_fault: OnFault | None = None) -> list[Finding]:
        """A rule that raises is switched off, and `on_fault` is told."""
        # In eval mode, BatchNorm's young statistics give scales that say nothing about training.
        if record.mode != "train":
            return []
        summaries, findings = StepSummaries(record), self.held_back()
        with best_effort("looking for a hidden NaN", on_fault):
            self._hidden = hidden_nan(record)
        if not summaries.is_finite:  # that has a finding of its own, and all else follows from it
            return findings
        for code in HEALTH_CODES:
            symptom = None
            with best_effort(f"running the rule {code}, which is now off", on_fault) as attempt:
                symptom = self._rules[code](summaries) if code in self._rules else None
            if attempt.error is not None:
                del self._rules[code]
            findings += self._judge(code, symptom, record.step)
        return findings

    def finish(self) -> list[Finding]:
        """Return the findings that were waiting for the end of a call."""
        doubtful = list(self._doubtful.items())
        return self.held_back() + [f for one in doubtful for f in self._judge(*one, math.inf)]

    def _judge(self, code: str, symptom: Symptom | None, step: float) -> list[Finding]:
        first = self._doubtful.pop(code, None)
        if symptom is None or code not in self._rules:
            return []
        if symptom.may_be_harmless:
            symptom = first or symptom
            if self.progress.has_learnt:
                return []
            if step < symptom.step + _STEPS_TO_LEARN:
                self._doubtful[code] = symptom
                return []
        self.reported += (code,)
        for done in (code, *symptom.explains):
            self._rules.pop(done, None)
        return [] if code in self._ignore else [_finding(code, symptom)]

    def held_back(self) -> list[Finding]:
        """A hidden NaN waits for the next recorded step or the end, as it may be traced by then."""
        hidden, self._hidden = self._hidden, None
        if hidden is None or {NON_FINITE, "nonfinite-data"} & self._found_codes():
            return []
        self.reported += (NON_FINITE,)
        return [] if NON_FINITE in self._ignore else [hidden]


def _finding(code: str, symptom: Symptom) -> Finding:
    title = code.replace("-", " ").capitalize()
    message = (
        f"{title} from train step {symptom.step}. {symptom.evidence}\n  Fix: {RULES[code].remedy}"
    )
    return Finding(code, message, symptom.layer, symptom.step)
