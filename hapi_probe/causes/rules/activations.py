"""Scores that a softmax, a loss or a metric reads in the wrong way."""

from __future__ import annotations

from paddle import metric

from hapi_probe.bridge import graph, layers
from hapi_probe.causes.base import Cause, Rule, Training
from hapi_probe.causes.examiner import MetricInput, SeenCall, SeenStep

_SOFTMAXES = ("softmax", "log_softmax")
_WITH_SOFTMAX = ("cross_entropy",)
_WITH_SIGMOID = ("binary_cross_entropy_with_logits",)


def place_of(training: Training, call: SeenCall) -> str:
    """Where a function was called: by which line of the user's, or else by which layer."""
    if call.line is not None:
        return f"{call.name}() at {call.line}"
    return f"{call.name}()" if call.layer is None else training.described(call.layer)


def _where(training: Training, call: SeenCall) -> str:
    return f"in {place_of(training, call)}" if call.line is None else f"at {call.line}"


def _is_trained_on(seen: SeenStep, call: SeenCall) -> bool:
    return call.node in seen.reached


class ActivationTwice(Rule):
    """Probabilities go to a loss that takes logits. A second log-softmax changes nothing."""

    def on_examined(self, seen: SeenStep) -> None:
        for call in filter(lambda call: _is_trained_on(seen, call), seen.calls):
            own = self._own_activation(seen, call)
            source = graph.trail(call.source)[-1] if own and call.source else None
            if graph.kind(source) not in ("Softmax", "Sigmoid"):
                continue
            first = next((c for c in seen.calls if source in graph.trail(c.node)), None)
            name = graph.kind(source).lower()
            where = "" if first is None else f" {_where(self.training, first)}"
            other = {
                ("softmax", "cross_entropy"): ", or pass use_softmax=False",
                ("sigmoid", _WITH_SIGMOID[0]): ", or use binary_cross_entropy (BCELoss)",
            }.get((name, call.name), "")
            self.found = Cause(
                f"The {name}{where} feeds {place_of(self.training, call)}, which applies its own "
                f"{own} again. Scores between 0 and 1 can never be confident, so the loss falls "
                "slowly and stays high.",
                f"remove the {name} and give the loss the logits{other}.",
                None if first is None else self.training.name_of(first.layer),
            )
            return

    def _own_activation(self, seen: SeenStep, call: SeenCall) -> str | None:
        if call.name in _WITH_SOFTMAX:
            return "softmax" if call.given.get("use_softmax", True) else None
        if call.name in _WITH_SIGMOID:
            return "sigmoid"
        # Inside the network, a gate or an attention may do that on purpose.
        is_in_loss = self.training.name_of(call.layer) is None or call.node in seen.outputs
        return "softmax" if call.name == "log_softmax" and is_in_loss else None


class SoftmaxAxis(Rule):
    """A softmax of the scores that runs over the batch, or of a layer's one output."""

    def on_examined(self, seen: SeenStep) -> None:
        losses = [c.source for c in seen.calls if c.name in (*_WITH_SOFTMAX, "nll_loss")]
        through = graph.MOVING | {"Log"}
        scores = {n for node in (*seen.outputs, *losses) for n in graph.trail(node, through)}
        for call in seen.calls:
            if call.name not in (*_SOFTMAXES, *_WITH_SOFTMAX) or not _is_trained_on(seen, call):
                continue
            if not call.shape or not call.given.get("use_softmax", True):
                continue
            axis, shape = call.given.get("axis", -1) % len(call.shape), call.shape
            is_final = call.node in scores or call.name in _WITH_SOFTMAX
            layer = self.training.name_of(call.layer)
            # Attention over one key is sound, and so is a batch of one.
            if shape[axis] == 1 and axis and (is_final or seen.layer_behind(call.source)):
                self.found = Cause(
                    f"The softmax {_where(self.training, call)} runs over axis {axis} of "
                    f"{list(shape)}, which has length 1. It gives 1, and passes no gradient.",
                    "take it over the axis that holds the choices. For one score, use a sigmoid.",
                    layer,
                )
            # A ranking loss has one score a row, and a contrastive one as many as there are rows.
            elif axis == 0 and shape[0] == call.rows > 1 and call.rows not in shape[1:]:
                has_choices = max(shape[1:], default=1) > 1
                if has_choices and (is_final or (layer and _rows_are_samples(seen))):
                    self.found = _over_the_batch(self.training, call)


def _rows_are_samples(seen: SeenStep) -> bool:
    """And not the instances of one bag, over which attention rightly runs."""
    batch = seen.step.batch
    return batch is not None and batch.indices is not None and batch.size in seen.output_rows


def _over_the_batch(training: Training, call: SeenCall) -> Cause:
    return Cause(
        f"The softmax {_where(training, call)} runs over axis 0 of {list(call.shape)}, which "
        "is the batch axis. Each sample's result depends on the other samples.",
        "pass the axis of the classes or the positions, usually axis=-1.",
        training.name_of(call.layer),
    )


class MetricMisread(Rule):
    """One of Paddle's metrics is given scores that it cannot read as the user means them."""

    def on_examined(self, seen: SeenStep) -> None:
        for given in seen.metrics:
            self.found = self.found or _misread(given)
        for call in seen.calls:
            if call.name == "argmax" and len(call.shape) == 2 and call.shape[1] == 1 < call.rows:
                is_output = not set(graph.trail(call.source)).isdisjoint(seen.outputs)
                if is_output and call.given.get("axis") in (1, -1):
                    self.found = _of_one_column(f"argmax() at {call.line}", call.shape)
        if self.found is not None:
            self.found = self.found._replace(mode=seen.step.mode)


def _misread(given: MetricInput) -> Cause | None:
    where = "" if given.line is None else f" at {given.line}"
    own = given.metric
    if own is not None and not layers.is_paddles(type(own).update):
        return None
    if given.values is not None:
        if given.values.min(initial=0) >= 0 or given.values.dtype.kind != "f":
            return None
        return Cause(
            f"{type(own).__name__}{where} is given logits, down to {given.values.min():.3g}, and "
            "reads them as probabilities. Scores outside 0 to 1 are counted wrongly.",
            "give it probabilities: apply a sigmoid in the metric's `compute`.",
        )
    if (own is not None and not isinstance(own, metric.Accuracy)) or len(given.shape) < 2:
        return None
    if given.shape[-1] == 1:
        return _of_one_column(f"Accuracy{where}", given.shape)
    if (most := max(getattr(own, "topk", [1]))) >= given.shape[-1]:
        return Cause(
            f"Accuracy{where} takes the top {most} of {given.shape[-1]} classes, so it is "
            "always 1.",
            "choose a `topk` below the number of classes.",
        )
    return None


def _of_one_column(what: str, shape: tuple[int, ...]) -> Cause:
    return Cause(
        f"{what} is given scores of shape {list(shape)}. The highest of one column is always "
        "class 0, so the accuracy is the share of label 0 whatever the network learns.",
        "compare the score with a threshold, or give the network one output for each class.",
    )
