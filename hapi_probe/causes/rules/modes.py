"""Dropout and BatchNorm that do not do what their step's mode needs."""

from __future__ import annotations

from paddle.nn import Layer

from hapi_probe import text
from hapi_probe.bridge import layers, modes, tensors
from hapi_probe.causes.base import Cause, Rule, Training, WeightSample, trainable
from hapi_probe.causes.examiner import DROPOUTS, SeenCall, SeenStep
from hapi_probe.causes.rules.activations import place_of
from hapi_probe.step import Step

_STEPS_IN_EVAL_MODE = 3


def _dropouts(seen: SeenStep, *, active: bool) -> list[SeenCall]:
    """The calls with a rate above zero."""
    return [
        call
        for call in seen.calls
        if call.name in DROPOUTS.split()
        and call.given.get("p", 0.5 if "dropout" in call.name else 0)
        and bool(call.given.get("training", True)) == active
    ]


def _is_plain_evaluation(seen: SeenStep) -> bool:
    """Not one that adapts the network, or samples it several times."""
    return seen.step.mode == "eval" and not seen.backwards and len(seen.step.calls) < 3


class WrongMode(Rule):
    """The whole network is in the other mode. A part that is switched by itself is a choice."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._steps = 0

    def on_examined(self, seen: SeenStep) -> None:
        if _is_plain_evaluation(seen) and (found := self._in_train_mode(seen)):
            self.found = Cause(
                f"The network evaluates in train mode: {text.listing(found, 4)} acted as in "
                "training. Dropout makes the results noisy and too low, and BatchNorm learns from "
                "the evaluation data.",
                "call network.eval() before evaluating, and network.train() after it.",
                next(iter(found.values())),
                "eval",
            )
        elif seen.step.mode == "train" and seen.backwards and seen.is_whole:
            found = self._in_eval_mode(seen)
            self._steps = self._steps + 1 if found else 0
            if self._steps >= _STEPS_IN_EVAL_MODE:
                self.found = Cause(
                    f"The network trains in eval mode: {text.listing(found, 4)} acted as in "
                    "evaluation. Dropout is off, and BatchNorm neither uses the batch's statistics "
                    "nor updates its own.",
                    "call network.train() before each epoch, and after each evaluation.",
                    next(iter(found.values())),
                )

    def _in_train_mode(self, seen: SeenStep) -> dict[str, str | None]:
        runs = [r for r in seen.runs.values() if r.network_training and r.modes == {True}]
        calls = [c for c in _dropouts(seen, active=True) if c.network_training]
        calls = [call for call in calls if self.training.name_of(call.layer) is not None]
        return self._named([r.layer for r in runs if modes.follows_the_mode(r.layer)], calls)

    def _in_eval_mode(self, seen: SeenStep) -> dict[str, str | None]:
        """Only those among the layers that learn: a backbone that is not trained may be still."""
        held, runs = self.training.held(), list(seen.runs.values())
        learn = [
            run
            for run in runs
            if id(run.layer) in seen.learning and not held.isdisjoint(map(id, trainable(run.layer)))
        ]
        if not learn or any(run.network_training or True in run.modes for run in learn):
            return {}
        calls = [
            call
            for call in _dropouts(seen, active=False)
            if call.layers_before > runs.index(learn[0]) and call.source in seen.reached
        ]
        return self._named([r.layer for r in learn if modes.follows_the_mode(r.layer)], calls)

    def _named(self, found: list[Layer], calls: list[SeenCall]) -> dict[str, str | None]:
        training = self.training
        named = {training.described(layer): training.name_of(layer) for layer in found}
        return named | {place_of(training, call): training.name_of(call.layer) for call in calls}


class RandomInEval(Rule):
    """A dropout that `eval()` does not reach. With `training=True` somebody has asked for that."""

    def on_examined(self, seen: SeenStep) -> None:
        training = self.training
        for call in _dropouts(seen, active=True) if _is_plain_evaluation(seen) else ():
            if call.network_training or call.layer is None:
                continue
            if call.line is not None and "training" not in call.given:
                what = f"{place_of(training, call)} is on by default, whatever the mode"
                fix = "pass training=self.training, or use an nn.Dropout made in __init__."
            elif call.line is None and training.name_of(call.layer) is None:
                what = f"{training.described(call.layer)} is no sublayer, so eval() misses it"
                fix = "make it in __init__, and keep it in an attribute or an nn.LayerList."
            else:
                continue
            evidence = f"A dropout stays on in eval mode: {what}. Evaluation is random and too low."
            self.found = Cause(evidence, fix, training.name_of(call.layer), "eval")
            return


class StatisticsNotUpdated(Rule):
    """A BatchNorm that is trained in train mode, and whose running statistics stay as they are."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._samples: list[tuple[Layer, WeightSample]] | None = None
        self._is_free_to_read = True
        self._due = 0

    def on_examined(self, seen: SeenStep) -> None:
        if seen.step.mode != "train" or not seen.is_whole:
            return
        norms = [
            run.layer
            for run in seen.runs.values()
            if modes.is_batch_norm(run.layer)
            and modes.follows_the_mode(run.layer)
            and run.modes == {True}
            and (trainable(run.layer) or len(layers.own_parameters(run.layer)) == 2)
        ]
        if self._samples is None:
            norms.sort(key=modes.momentum_of, reverse=True)
            chosen = norms[:3] + norms[3:][-1:]
            self._samples = [(n, WeightSample(layers.running_statistics([n]))) for n in chosen]
            on_host = all(map(tensors.on_host, layers.running_statistics(chosen)))
            self._is_free_to_read = on_host or modes.momentum_of(chosen[0]) >= 1
        else:  # it has run in train mode since
            self._samples = [(norm, sample) for norm, sample in self._samples if norm in norms]
            self._due += 1
        self.is_done = not self._samples

    def wants_every_step(self) -> bool:
        return False

    def on_step_end(self, step: Step) -> None:
        if self._due and self._is_free_to_read:
            self._judge()

    def on_pass_end(self, mode: str) -> None:
        if self._due:
            self._judge()

    def _judge(self) -> None:
        self.is_done = True
        if not (still := [norm for norm, sample in self._samples or () if not sample.has_moved()]):
            return
        why, fix = "", "do not overwrite `_mean` and `_variance` in the loop."
        if (momentum := modes.momentum_of(still[0])) >= 1:
            why = f" Its momentum is {momentum:g}, and in Paddle that is the share that is kept."
            fix = "use momentum=0.9, or use_global_stats=True to freeze the statistics."
        self.found = Cause(
            f"The running statistics of {self.training.listed(still)} do not move in training."
            f"{why} Evaluation will normalise with values that do not fit the data.",
            fix,
            self.training.name_of(still[0]),
        )
