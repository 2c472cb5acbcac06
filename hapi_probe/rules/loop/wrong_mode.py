"""The rule `wrong-mode`."""

from __future__ import annotations

from hapi_probe.record import Finding
from hapi_probe.rules.base import Rule
from hapi_probe.rules.facts.trace import FunctionCall, LayerRun, StepTrace, name_of
from hapi_probe.text import listing, sentence

_STEPS_IN_EVAL_MODE = 3


class WrongMode(Rule):
    """The network evaluates in train mode, or trains in eval mode, and has dropout or BatchNorm.

    In train mode, dropout makes an evaluation noisy and BatchNorm learns from its data. In eval
    mode, training has no dropout, and BatchNorm's statistics stand still. A part that is switched
    by itself is a choice, and is not reported.

    Example:
        for x, y in validation:
            scores = network(x)

    Use instead:
        network.eval()
        for x, y in validation:
            scores = network(x)
        network.train()
    """

    code = "wrong-mode"
    reads = (StepTrace,)
    hides = ("statistics-not-updated", "class-maps-differ")

    def __init__(self) -> None:
        self._steps = 0

    def check(self, trace: StepTrace) -> Finding | None:
        if trace.is_plain_evaluation and (found := _in_train_mode(trace)):
            evidence = sentence(
                "The network evaluates in train mode: {parts} acted as in training. Dropout makes "
                "the results noisy and too low, and BatchNorm learns from the evaluation data.",
                parts=listing(found, 4),
            )
            fix = sentence("call network.eval() before evaluating, and network.train() after it.")
            return self.finding(evidence, fix, layer=next(iter(found.values())), mode="eval")
        if trace.mode == "train" and trace.backwards and trace.is_whole:
            found = _in_eval_mode(trace)
            self._steps = self._steps + 1 if found else 0
            if self._steps >= _STEPS_IN_EVAL_MODE:
                evidence = sentence(
                    "The network trains in eval mode: {parts} acted as in evaluation. Dropout is "
                    "off, and BatchNorm neither uses the batch's statistics nor updates its own.",
                    parts=listing(found, 4),
                )
                fix = sentence("call network.train() before each epoch, and after each evaluation.")
                return self.finding(evidence, fix, layer=next(iter(found.values())))
        return None


def _in_train_mode(trace: StepTrace) -> dict[str, str | None]:
    runs = [run for run in trace.runs if run.network_training and run.modes == {True}]
    calls = [c for c in trace.dropouts(active=True) if c.network_training and name_of(c.layer)]
    return _named(runs, calls)


def _in_eval_mode(trace: StepTrace) -> dict[str, str | None]:
    """Only the layers that learn count, since a backbone that is not trained may be still."""
    runs = [run for run in trace.runs if run.learns and run.is_trained]
    if not runs or any(run.network_training or True in run.modes for run in runs):
        return {}
    first, calls = trace.runs.index(runs[0]), trace.dropouts(active=False)
    return _named(runs, [c for c in calls if c.layers_before > first and c.source in trace.reached])


def _named(runs: list[LayerRun], calls: list[FunctionCall]) -> dict[str, str | None]:
    """Return the layer's name for each part that acts by the mode, keyed by its description."""
    named = {str(run.layer): run.layer.name for run in runs if run.follows_mode}
    return named | {str(call): name_of(call.layer) for call in calls}
