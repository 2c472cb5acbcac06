"""The rule `loss-mismatch`."""

from __future__ import annotations

import math

import numpy as np

from hapi_probe.common.text import sentence
from hapi_probe.record import Finding
from hapi_probe.rules.base import ALL_VALUES, Rule
from hapi_probe.rules.facts.losses import BINARY, VALUES, LossCall, LossSample
from hapi_probe.rules.facts.trace import ADDING, CONVOLUTIONS, MOVING, FunctionCall, StepTrace

_SAMPLES = 4  # steps whose labels are checked; more would keep steps from being plain
_IGNORED = -100  # the label that `binary_cross_entropy_with_logits` ignores internally
_NOISE = 0.4  # a GAN's labels are often moved a little past 0 and 1
_RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1), "Relu": (0, math.inf)}
_OUT_OF_REACH = 0.2  # the fraction of the targets that may lie outside the activation's range


class LossMismatch(Rule):
    """Labels or scores are not what the loss expects, such as class numbers in a binary loss.

    Paddle accepts these, and minimises something else: labels outside 0 to 1 in a binary loss;
    logits or probabilities where `nll_loss` and `kl_div` expect log-probabilities; logits with
    `use_softmax=False`; and targets that the last activation cannot reach. Labels are not judged
    if the loss is weighted or not reduced, since a mask may follow.

    Example:
        loss = F.nll_loss(network(x), labels)

    Use instead:
        loss = F.nll_loss(F.log_softmax(network(x)), labels)
    """

    code = "loss-mismatch"
    reads: tuple[type, ...] = (StepTrace, LossSample)
    hides = (*ALL_VALUES, "one-class-only")

    def __init__(self) -> None:
        self._samples = 0

    def check(self, fact: StepTrace | LossSample) -> Finding | None:
        if isinstance(fact, StepTrace):
            used = [call for call in fact.calls if call.source and call.node in fact.reached]
            found = [(_wrong_scores(fact, call), call.outer_line) for call in used]
        else:
            self._samples += 1
            self.reads = self.reads if self._samples < _SAMPLES else (StepTrace,)
            plain = [loss for loss in fact.calls if loss.mean is not None]
            found = [(_wrong_labels(loss), loss.line) for loss in plain]
        for words, line in found:
            if words is not None:
                where = sentence("The loss is computed at {line}.", line=line) if line else ""
                return self.finding([words[0], where], words[1], line)
        return None


def _wrong_scores(trace: StepTrace, loss: FunctionCall) -> tuple[str, str] | None:
    """Return the evidence and the fix if the loss's first argument is of the wrong kind."""
    wants_logarithms = loss.name in ("nll_loss", "kl_div")
    if not wants_logarithms and loss.given.get("use_softmax", True):
        return None
    trail, users = trace.graph.trail(loss.source), trace.graph.users(trace.reached)
    # `nll_loss` also serves to pick each label's score, for a formula of the user's own.
    is_picking = loss.name == "nll_loss" and loss.given.get("reduction") == "none"
    if is_picking or any(len(users[node]) > 1 for node in trail):
        return None
    layer = trace.run_behind(loss.source)
    # A class of the user's may have the name of Paddle's, and end in an activation.
    last = trace.graph.kinds[trail[-1]] if trail else ""
    is_activated = any(kind in last for kind in ("Softmax", "Sigmoid", "Log"))
    if layer is not None and layer.layer.kind in ("Linear", *CONVOLUTIONS) and not is_activated:
        if not wants_logarithms:
            evidence = sentence(
                "With use_softmax=False, cross_entropy expects probabilities, but it is given the "
                "logits of {layer}. It takes their logarithm, also where they are negative.",
                layer=layer.layer,
            )
            return evidence, sentence("remove use_softmax=False.")
        evidence = sentence(
            "{loss} expects log-probabilities, but it is given the logits of {layer}. The loss "
            "then has no lower bound, and falls as the logits grow.",
            loss=loss.name,
            layer=layer.layer,
        )
        return evidence, sentence("apply F.log_softmax to the logits before the loss.")
    # `1 + nll_loss(probabilities)` is the mean absolute error, which is used for noisy labels.
    is_whole_loss = all(trace.graph.kinds[user] in MOVING | ADDING for user in users[loss.node])
    is_meant = loss.name == "nll_loss" and not is_whole_loss
    if wants_logarithms and trace.graph.kinds[trail[-1]] == "Softmax" and not is_meant:
        evidence = sentence(
            "{loss} expects log-probabilities, but it is given the probabilities of a softmax. "
            "The loss is then negative, and a confident mistake gets almost no gradient.",
            loss=loss.name,
        )
        return evidence, sentence("use log_softmax in place of that softmax.")
    return None


def _wrong_labels(loss: LossCall) -> tuple[str, str] | None:
    """Return the evidence and the fix if the labels are of the wrong kind."""
    labels = loss.labels[np.isfinite(loss.labels) & (loss.labels != _IGNORED)].astype(float)
    if not len(labels):
        return None
    low, high = labels.min(), labels.max()
    if loss.kind == BINARY and (low < -_NOISE or high > 1 + _NOISE):
        evidence = sentence(
            "A binary cross-entropy expects labels from 0 to 1, but they run from {low:.4g} to "
            "{high:.4g}. The loss then has no lower bound.",
            low=low,
            high=high,
        )
        return evidence, _fix_for_binary(labels)
    if loss.kind == VALUES and loss.made_by in _RANGES:
        lowest, highest = _RANGES[loss.made_by]
        missed = np.mean((labels < lowest - _NOISE) | (labels > highest + _NOISE))
        if missed > _OUT_OF_REACH:
            evidence = sentence(
                "The targets run from {low:.4g} to {high:.4g}, but the prediction comes from a "
                "{name}, which cannot reach {missed:.0%} of them.",
                low=low,
                high=high,
                name=loss.made_by.lower(),
                missed=np.mean((labels < lowest) | (labels > highest)),
            )
            return evidence, sentence(
                "remove that last {name}, or scale the targets into its range.",
                name=loss.made_by.lower(),
            )
    return None


def _fix_for_binary(labels: np.ndarray) -> str:
    values = np.unique(labels)
    if (values % 1).any() or len(values) > 100:
        return sentence("scale the targets to between 0 and 1, or use mse_loss.")
    if len(values) > 2 and np.isin(values, (-1, 0, 1, 255)).all():
        return sentence(
            'leave out the labels that are neither 0 nor 1: pass reduction="none", and average '
            "over the others."
        )
    if len(values) > 2 and values[-1] > 100:
        return sentence("if the targets are pixels, divide them by 255.")
    return sentence(
        "if there are two classes, make their labels 0 and 1. For more, give the network one "
        "output for each class, and use cross_entropy on its logits."
    )
