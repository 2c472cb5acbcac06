"""The table of training rules, and the listener that runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe.causes.base import Cause, Rule, Training
from hapi_probe.causes.examiner import Examiner
from hapi_probe.causes.losses import LossReader
from hapi_probe.causes.rules import (
    activations,
    class_maps,
    cuts,
    labels,
    learning,
    loading,
    mixing,
    modes,
    order,
    rates,
    weights,
)
from hapi_probe.errors import OUTSIDE_ERRORS, HealthWarning, best_effort
from hapi_probe.options import Options
from hapi_probe.record import Finding
from hapi_probe.step import STEP_EVENTS, Call, Reporter, Step, StepListener, TrainingSetup


class _Row(NamedTuple):
    """A line of the table: the rule, and the codes that would only repeat its fault."""

    rule: type[Rule]
    explains: tuple[str, ...] = ()


# Causes come before the faults that they can bring about.
RULES = {
    "weights-not-loaded": _Row(loading.WeightsNotLoaded),
    "layer-made-in-forward": _Row(
        weights.LayerMadeInForward, ("random-in-eval", "not-in-optimizer")
    ),
    "unregistered-layer": _Row(weights.UnregisteredLayer, ("random-in-eval",)),
    "softmax-axis": _Row(
        activations.SoftmaxAxis,
        ("samples-mixed", "activation-twice", "metric-misread", "one-class-only"),
    ),
    "activation-twice": _Row(activations.ActivationTwice),
    "samples-mixed": _Row(mixing.SamplesMixed),
    "metric-misread": _Row(activations.MetricMisread),
    "not-in-optimizer": _Row(weights.NotInOptimizer),
    "graph-cut": _Row(cuts.GraphCut),
    "gradients-not-cleared": _Row(order.GradientsNotCleared),
    "gradients-discarded": _Row(order.GradientsDiscarded),
    "optimizer-not-stepped": _Row(
        order.OptimizerNotStepped, ("scheduler-not-stepped", "learning-rate-gone")
    ),
    "wrong-mode": _Row(modes.WrongMode, ("statistics-not-updated", "class-maps-differ")),
    "random-in-eval": _Row(modes.RandomInEval),
    "statistics-not-updated": _Row(modes.StatisticsNotUpdated, ("class-maps-differ",)),
    "scheduler-not-stepped": _Row(rates.SchedulerNotStepped, ("learning-rate-gone",)),
    "learning-rate-gone": _Row(rates.LearningRateGone),
    "one-class-only": _Row(labels.OneClassOnly),
    "labels-in-order": _Row(labels.LabelsInOrder, ("class-maps-differ",)),
    "class-maps-differ": _Row(class_maps.ClassMapsDiffer),
    "not-learning": _Row(learning.NotLearning),
}
CAUSE_CODES = tuple(RULES)
_EVENTS = [name for name in dir(Rule) if name.startswith(("on_", "wants_")) or name == "close"]
# So many steps are examined at first. Compiled steps show nothing, so recorded ones may follow.
_FIRST_STEPS, _MOST_TRIES = 3, 8
_QUIET_STRIDE = 4


class CauseFinder(StepListener):
    """Passes the events on to the rules that are still looking, and reports what they find.

    Steps are examined early and then ever more rarely, and a rule that has seen enough retires, so
    that a healthy step pays next to nothing. A rule that raises is switched off with a note.
    """

    skips_when_quiet = STEP_EVENTS - {"on_step_end"}

    def __init__(self, setup: TrainingSetup, options: Options, reporter: Reporter) -> None:
        self._training = Training(setup, options, reporter)
        self._losses = LossReader()
        self._examiner = Examiner(self._training, self._losses, reporter.check_fault)
        self._rules = {
            code: row.rule(self._training)
            for code, row in RULES.items()
            if not (setup.static and row.rule.needs_dynamic_mode)
        }
        # Every rank runs the same script, so the first speaks for all.
        self._retire(*(RULES if reporter.rank else reporter.found_codes))
        self._is_watching = self._has_news = False
        self._wants_every_step = True
        self._examined = self._tries = self._in_eval_mode = 0
        self._next_look, self._eval_pass_seen = 4 * (_FIRST_STEPS + 1), -1
        self._eval_looks = 0

    def wants(self, step: Step) -> bool:
        steps, setup = self._training.steps, self._training.setup
        if self._wants_every_step or steps < _FIRST_STEPS or steps == self._next_look:
            return True
        if setup.model is None and not setup.network.training:
            return self._in_eval_mode <= 2 * _FIRST_STEPS or self._wants_losses(step.mode)
        return not steps % _QUIET_STRIDE and self._wants_losses(step.mode)

    def on_step_begin(self, step: Step) -> None:
        if self._training.setup.static or step.mode == "predict":
            return
        closely = self._is_due(step)
        if closely or self._wants_losses(step.mode):
            self._is_watching = True
            self._examiner.start(step, closely=closely)

    def on_forward(self, step: Step, call: Call) -> None:
        self._send("on_forward", step, call)

    def on_before_backward(self, step: Step | None, losses: Sequence[paddle.Tensor]) -> None:
        if self._is_watching:
            self._examiner.before_backward(losses)
        self._send("on_before_backward", step, losses)

    def on_after_backward(self, step: Step | None) -> None:
        if self._is_watching:
            self._examiner.after_backward()
        self._send("on_after_backward", step)

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        updating = self._training.updating
        if optimizer not in updating:
            updating[:] = [*updating[-15:], optimizer]  # a loop may make one for each task
        self._send("on_before_update", step, optimizer)

    def on_gradients_cleared(self, step: Step | None, owner: Optimizer | Layer) -> None:
        self._send("on_gradients_cleared", step, owner)

    def on_state_loaded(
        self, step: Step | None, layer: Layer, state: Mapping[str, Any], unused: Sequence[str]
    ) -> None:
        self._send("on_state_loaded", step, layer, state, unused)
        self._wants_every_step = True

    def on_step_error(self, step: Step, error: BaseException) -> None:
        self._is_watching = False
        self._examiner.stop()

    def on_step_end(self, step: Step) -> None:
        self._training.steps += step.mode == "train"
        if step.is_quiet and self._training.steps % _QUIET_STRIDE:
            return
        if self._is_watching:
            self._is_watching, seen = False, self._examiner.stop()
            if seen is not None:
                self._examined += seen.is_whole and step.mode == "train"
                self._send("on_examined", seen)
            self._losses.end_step()
            self._pass_on_losses(waiting=False)
        self._send("on_step_end", step)
        if self._has_news:
            self._report(step.number if step.mode == "train" else None)
        if not step.is_quiet:
            self._wants_every_step = any(rule.wants_every_step() for rule in self._in_steps)

    def on_pass_end(self, mode: str) -> None:
        self._pass_on_losses(waiting=True)
        self._training.passes += mode == "train"
        self._training.eval_passes += mode == "eval"
        self._send("on_pass_end", mode)
        self._report(None)

    def close(self) -> None:
        self._is_watching = False
        self._examiner.stop()
        self._pass_on_losses(waiting=True)
        self._send("close")
        self._report(None)
        self._retire(*RULES)

    def _wants_losses(self, mode: str) -> bool:
        return any(rule.wants_losses(mode) for _, rule in self._listening["wants_losses"])

    def _is_due(self, step: Step) -> bool:
        training = self._training
        if not self._listening["on_examined"]:
            return False
        if step.mode == "eval":
            # The first of a pass, or the first after more training where no pass ends.
            mark = training.eval_passes + training.steps
            if mark == self._eval_pass_seen:
                return False
            self._eval_pass_seen, self._eval_looks = mark, self._eval_looks + 1
            return self._eval_looks.bit_count() == 1
        if training.steps == self._next_look:
            self._next_look *= 4
            return True
        if self._examined < _FIRST_STEPS and self._tries < _MOST_TRIES:
            is_due = training.steps < _FIRST_STEPS or step.recorded
            self._tries += is_due
            return is_due
        # hapi sets the mode inside the step.
        if training.setup.model is None and not training.setup.network.training:
            self._in_eval_mode += 1
            return self._in_eval_mode <= 2 * _FIRST_STEPS
        return False

    def _pass_on_losses(self, *, waiting: bool) -> None:
        fault = self._training.reporter.check_fault
        with best_effort("reading the labels", fault, expected=OUTSIDE_ERRORS):
            for losses in self._losses.take(waiting=waiting):
                self._send("on_losses", losses)

    def _send(self, event: str, *args: Any) -> None:
        for code, rule in self._listening[event]:
            try:
                if rule.found is None and not rule.is_done:
                    getattr(rule, event)(*args)
            except Exception:
                rule.is_done = True
                doing = f"running the rule {code}, which is now off"
                with best_effort(
                    doing, self._training.reporter.check_fault, expected=OUTSIDE_ERRORS
                ):
                    raise
            if rule.is_done or rule.found is not None:
                self._has_news = True

    def _report(self, step: int | None) -> None:
        """Between steps, so that a warning which the user's filter raises spoils none."""
        training, self._has_news = self._training, False
        self._retire(*training.reporter.found_codes)
        for code, rule in list(self._rules.items()):
            if code in self._rules and (cause := rule.found) is not None:
                self._retire(code, "not-learning", *RULES[code].explains)
                if code not in training.options.ignore:
                    self._tell(code, cause, step)
        self._retire(*(code for code, rule in self._rules.items() if rule.is_done))

    def _tell(self, code: str, cause: Cause, step: int | None) -> None:
        message = f"{cause.evidence}\n  Fix: {cause.fix}"
        finding = Finding(code, message, cause.layer, step, mode=cause.mode)
        self._training.reporter.report(finding, HealthWarning(message, code=code))

    def _retire(self, *codes: str) -> None:
        for code in codes:
            self._rules.pop(code, None)
        self._listening = {
            event: [
                (code, rule)
                for code, rule in self._rules.items()
                if getattr(type(rule), event) is not getattr(Rule, event)
            ]
            for event in _EVENTS
        }
        events = (*STEP_EVENTS, "wants_losses")
        self._in_steps = {rule for event in events for _, rule in self._listening[event]}
