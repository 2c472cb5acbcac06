"""The rule `eval-scale`."""

from __future__ import annotations

import numpy as np

from hapi_probe.common.text import sentence
from hapi_probe.record import Finding
from hapi_probe.rules.base import DataRule
from hapi_probe.rules.facts.data import Scale, TwoScales, Where


class EvalScale(DataRule):
    """Evaluation inputs are far larger or smaller than training's, or only one split is normalized.

    The network has never seen such values, so the evaluation says little about it. In a loop of
    your own, what counts is what the network is given, after any scaling in the loop.

    Example:
        train = MNIST(transform=Compose([ToTensor(), Normalize([0.13], [0.31])]))
        test = MNIST(mode="test", transform=ToTensor())

    Use instead:
        test = MNIST(mode="test", transform=train.transform)
    """

    code = "eval-scale"
    reads = (TwoScales,)

    def check(self, scales: TwoScales) -> Finding | None:
        train, other, are_inputs = scales
        trained, both = train.with_enough_rows(), (train.normalize, other.normalize)
        normalize_unlike = None not in both and train.normalize != other.normalize
        for path, scale in other.with_enough_rows().items():
            usual = trained.get(path)
            if usual and (
                _far_apart(usual, scale) or (normalize_unlike and _shifted(usual, scale))
            ):
                field = str(Where(other.split, path=path))
                if are_inputs:
                    field = sentence(
                        "{split} data, as the network's input {position},",
                        split=other.split,
                        position=path[0],
                    )
                evidence = sentence(
                    "{field} runs {span}, but in the train data it runs {usual}.",
                    field=field,
                    span=scale.span,
                    usual=usual.span,
                )
                fix = sentence(
                    "scale and normalize the {split} data exactly as the train data.",
                    split=other.split,
                )
                return self.finding(evidence, fix, mode=other.split)
        return None


def _far_apart(one: Scale, other: Scale) -> bool:
    """Return True if one input is far larger than the other, or only one image is centred."""
    for small, large in ((one, other), (other, one)):
        peak = np.quantile(small.peaks, 0.9)
        if peak > 0 and np.quantile(large.peaks, 0.1) > 5 * peak:
            return True
        if peak > 0 and np.median(large.peaks) > 20 * peak:
            return True
        # Images from 0 to 1 on one side, and centred on the other.
        unit = small.rows[:, 0].min() >= 0 and small.rows[:, 1].max() <= 1
        centred = np.quantile(large.rows[:, 0], 0.75) < -0.35
        if unit and centred and small.is_image and large.median(3) > 1.7 * small.median(3):
            return True
    return False


def _shifted(one: Scale, other: Scale) -> bool:
    """Return True if the inputs' standard deviations or means clearly differ."""
    low, high = sorted((one.median(3), other.median(3)))
    return high > 1.5 * low or abs(one.median(2) - other.median(2)) > high
