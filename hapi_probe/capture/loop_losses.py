"""The validation loss of a loop that tells the Probe nothing, from the script's own calls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle

from hapi_probe.bridge import functions, tensors
from hapi_probe.bridge.functions import ReturnedCall
from hapi_probe.bridge.reductions import LossReductions, Reduction, is_close, values_of
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.capture.samples import highest, row_means
from hapi_probe.record import Note
from hapi_probe.step import Call, Reporter, Step, TrainingSetup

_NOT_PROVEN = (
    "Some evaluation steps have no loss: they were not seen to compute the one that training "
    "minimises, by the same function. To store another, use `with probe.step('eval') as step` and "
    "step.log(loss=...)."
)


class _Formula(NamedTuple):
    """How a loss is made from the reductions at some lines of code.

    It is `sign` times the sum of the results at the places `terms`, over the one at `divisor`.
    """

    sites: tuple[Any, ...]  # of each reduction at those lines, in order
    sign: int
    terms: tuple[int, ...]
    divisor: int | None = None

    def of(self, values: Sequence[float]) -> float:
        divisor = 1.0 if self.divisor is None else values[self.divisor]
        return self.sign * sum(values[n] for n in self.terms) / divisor if divisor else math.nan

    def own(self, found: Sequence[Reduction]) -> list[Reduction]:
        return [reduction for reduction in found if reduction.site in self.sites]


class _Scored(NamedTuple):
    """A call of one of Paddle's losses over classes."""

    scores: paddle.Tensor
    labels: paddle.Tensor
    ignored: int  # the label that does not count
    losses: paddle.Tensor  # of each label; `nll_loss` may have reduced them already
    manner: tuple[Any, ...]  # its reduction, its ignored label, and whether it is unweighted

    def mean(self) -> float:
        """Return their sum, divided by the labels that count. This waits for a device."""
        count = int((tensors.to_numpy(self.labels) != self.ignored).sum())
        return tensors.mean_of(self.losses) * math.prod(self.losses.shape) / max(count, 1)


class LoopLosses:
    """Learns from training steps which lines reduce the loss, and reads those in an evaluation.

    Such a line is inside one of Paddle's losses, or in a function of the script's that both use.
    Nothing of the script's is called, and nothing is held beyond the step.
    """

    def __init__(self, setup: TrainingSetup, reporter: Reporter) -> None:
        self._reporter, self._reductions = reporter, LossReductions(setup.network)
        self._watcher = Watcher(self._install)
        self._formula: _Formula | None = None
        self._manner: tuple[Any, ...] | None = None  # of the call whose mean is the whole loss
        self._scored: list[_Scored] = []
        self._recorded_steps = 0
        self._is_watching = self._has_said_why = False

    def on_forward(self, step: Step, call: Call) -> None:
        if call is not step.calls[0]:
            self.stop()  # which call's output a loss is of cannot be told
            return
        self._recorded_steps += step.mode == "train" and step.recorded
        learns = step.recorded and self._recorded_steps.bit_count() == 1
        if learns or (step.mode == "eval" and self._recorded_steps):
            self._is_watching = True
            self._reductions.start(call.size)
            self._watcher.start()

    def stop(self) -> tuple[list[Reduction], list[_Scored]]:
        """Stop watching, and let go of what was seen by returning it."""
        if not self._is_watching:
            return [], []
        scored, self._scored, self._is_watching = self._scored, [], False
        self._watcher.stop()
        self._reductions.stop()
        return self._reductions.take_all(), scored

    def on_step_end(self, step: Step) -> None:
        found, scored = self.stop()
        if not found:
            return
        loss, only = step.metrics.get("loss"), scored[0] if len(scored) == 1 else None
        if step.mode == "train" and loss is not None:
            value = loss if isinstance(loss, float) else tensors.mean_of(loss)
            self._learn(found, value)
            is_whole = only and math.isclose(only.mean(), value, rel_tol=1e-5)
            self._manner = only.manner if only and is_whole else None
        if step.mode == "train" or loss is not None:
            return
        if only and only.manner == self._manner and not self._fitting(found):
            # Paddle 2.6 reduces at other lines when no label of the batch is ignored.
            self._learn(found, only.mean())
        if formula := self._fitting(found):
            with tensors.no_grad_eager():
                self._fill_in(step, formula, formula.own(found), scored)
        elif step.batch is not None and not self._has_said_why:
            self._has_said_why = True
            self._reporter.emit(Note(_NOT_PROVEN))

    def _fitting(self, found: list[Reduction]) -> _Formula | None:
        formula = self._formula
        fits = formula and formula.sites == tuple(each.site for each in formula.own(found))
        return formula if fits else None

    def _install(self, watcher: Watcher) -> None:
        wanted = functions.operations("cross_entropy nll_loss")
        functions.watch_calls(watcher, wanted, self._on_loss, self._reporter.fault)

    def _on_loss(self, call: ReturnedCall) -> None:
        scores, labels = call.first, call.given.get("label")
        if len(self._scored) < 2 and isinstance(labels, paddle.Tensor):
            given, result = call.given, call.result.detach()
            ignored = given.get("ignore_index", -100)
            manner = given.get("reduction", "mean"), ignored, given.get("weight") is None
            self._scored.append(_Scored(scores.detach(), labels.detach(), ignored, result, manner))

    def _learn(self, found: list[Reduction], loss: float) -> None:
        if not (math.isfinite(loss) and loss):  # many a wrong formula gives such a value too
            return
        values, self._formula = values_of(found), None
        for each in _formulas(found):
            if is_close(each.of(values), loss, found[each.terms[0]]):
                used = {found[n].site for n in (*each.terms, each.divisor) if n is not None}
                kept = [n for n, reduction in enumerate(found) if reduction.site in used]
                divisor = None if each.divisor is None else kept.index(each.divisor)
                sites = tuple(found[n].site for n in kept)
                self._formula = _Formula(
                    sites, each.sign, tuple(map(kept.index, each.terms)), divisor
                )
                return

    def _fill_in(
        self,
        step: Step,
        formula: _Formula,
        found: list[Reduction],
        scored: list[_Scored],
    ) -> None:
        step.metrics["loss"] = formula.of(values_of(found))
        terms, call = [found[n] for n in formula.terms], step.calls[0]
        if not all(term.source for term in terms):
            return
        # A sample's loss is on the scale of the step's: its row's mean, or under a sum its sum.
        rows = [row_means(term.source().astype("float32")).reshape([-1]) for term in terms]  # type: ignore[misc]
        is_summed = formula.divisor is None and not terms[0].is_mean
        factor = formula.sign * (math.prod(terms[0].shape[1:]) if is_summed else 1)
        own = step.per_sample[call.batch] = {"loss": factor * paddle.add_n(rows)}
        if len(scored) != 1:
            return
        scores, labels, ignored = scored[0][:3]
        has_classes = scores.ndim == 2 and scores.shape[0] == call.size
        if has_classes and not labels.is_floating_point() and math.prod(labels.shape) == call.size:
            own["label"], own["prediction"] = labels, highest(scores)
            truth, made = (tensors.to_numpy(own[name]).ravel() for name in ("label", "prediction"))
            if (counted := truth != ignored).any():
                step.metrics.setdefault("acc", float((truth == made)[counted].mean()))


def _formulas(found: Sequence[Reduction]) -> Iterator[_Formula]:
    """Yield the ways in which these may make a loss. The earliest reduction is the innermost."""
    places = range(len(found))
    means = [place for place in places if found[place].is_mean]
    for sign in (1, -1):
        yield from (
            _Formula((), sign, (place,)) for place in places if math.prod(found[place].shape) > 1
        )
        # A masked or weighted mean divides by another total.
        yield from (
            _Formula((), sign, (one,), other) for one, other in itertools.permutations(places, 2)
        )
        yield from (_Formula((), sign, tuple(means[:count])) for count in range(2, len(means) + 1))
