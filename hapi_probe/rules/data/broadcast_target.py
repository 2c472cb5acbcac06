"""The rule `broadcast-target`."""

from __future__ import annotations

import math

from hapi_probe.record import Finding
from hapi_probe.rules.base import NOT_LEARNING, DataRule
from hapi_probe.rules.facts.data import LossShapes
from hapi_probe.text import sentence


class BroadcastTarget(DataRule):
    """The loss broadcasts the target against the prediction, such as `[N]` against `[N, 1]`.

    It then compares each prediction with every target, and the network learns only their mean.

    Example:
        return features, np.float32(price)

    Use instead:
        return features, np.float32([price])
    """

    code = "broadcast-target"
    reads = (LossShapes,)
    hides = NOT_LEARNING

    def check(self, shapes: LossShapes) -> Finding | None:
        if not shapes.is_elementwise:
            return None
        evidence = sentence(
            "{field} makes a target of shape {target}, but the prediction has the shape "
            "{prediction}.",
            field=shapes.where,
            target=shapes.target,
            prediction=shapes.prediction,
        )
        if math.prod(shapes.target) == math.prod(shapes.prediction):
            effect = sentence(
                "The loss, {loss}, broadcasts them to {joint}, and so compares each prediction "
                "with every target.",
                loss=shapes.loss,
                joint=shapes.joint,
            )
        else:
            effect = sentence(
                "The loss, {loss}, broadcasts them to {joint}, and so repeats the smaller.",
                loss=shapes.loss,
                joint=shapes.joint,
            )
        fix = sentence("give each sample's target the shape {shape}.", shape=shapes.prediction[1:])
        return self.finding_at(shapes.where, [evidence, effect], fix)
