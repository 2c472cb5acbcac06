"""Each sample's own loss, label and prediction, from a hapi step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import hapi, layers, nested, tensors
from hapi_probe.capture.device import take_rows
from hapi_probe.errors import best_effort, format_error
from hapi_probe.record import Note
from hapi_probe.sandbox.purity import is_pure
from hapi_probe.step import Reporter, Step

_NOT_PURE = (
    "The loss of single samples is not kept: that takes another call of the loss, which was not "
    "shown to be free of side effects. The trial shows that, where it can fork, unless check=False."
)
_NO_LOSS = "The loss of single evaluation samples is not kept: {}."
_NO_REDUCTION = (
    "the loss has no `reduction` option. Give it one, which returns a value for each sample when "
    'it is "none"'
)
_PADDED = (
    "The loss of a rank's last evaluation batch includes the samples that its sampler repeated to "
    "fill it, because the loss could not be computed again without them."
)


class SampleOutcomes:
    """Adds what takes another call of a hapi step's loss, if that is Paddle's or proves pure."""

    def __init__(self, loss: Callable[..., Any] | None, may_try: bool, reporter: Reporter) -> None:
        self._loss, self._may_try, self._reporter = loss, may_try, reporter
        self._has_unreduced = hapi.unreduced(loss) is not None
        self._is_pure: bool | None = True if layers.is_paddles(loss) else None
        self._error: BaseException | None = None  # of the latest call
        self._has_said_why = False

    def add(self, step: Step, outputs: Any, labels: Any) -> None:
        """Fill in `step.per_sample`, and take a distributed sampler's repeats out of the loss."""
        rows = None if step.batch is None else step.batch.real_rows
        if not (step.inputs and step.batch_size) or step.mode == "predict":
            return
        with tensors.no_grad_eager():
            outputs, labels = _as_tensors(outputs), _as_tensors(labels)
            if step.keeps_samples and outputs and (labels or step.mode == "eval"):
                if found := self._per_sample(outputs, labels, step):
                    step.per_sample = {step.batch: found}
            elif self._loss is not None:
                self._say_why(step, "the network's output could not be seen")
            if rows is not None and len(rows) and "loss" in step.metrics:
                losses = self._without_padding([*outputs, *labels], rows, step) if outputs else {}
                step.metrics.update(losses)
                if not losses:
                    self._reporter.emit(Note(_PADDED))

    def _say_why(self, step: Step, reason: str) -> None:
        if step.mode == "eval" and not self._has_said_why:
            self._has_said_why = True
            self._reporter.emit(Note(_NO_LOSS.format(reason)))

    def _call(self, loss: Any, given: list[Any]) -> Any:
        """None if it may not be called, or does not support what it offers."""
        if self._is_pure is None:
            self._is_pure = self._may_try and is_pure(
                functools.partial(loss, *tensors.map_tensors(_on_host, given)), loss, self._loss
            )
            if not self._is_pure and self._has_unreduced:
                self._reporter.emit(Note(_NOT_PURE))
        with best_effort("calling the loss again", expected=True) as attempt:
            self._error = None
            return loss(*given) if self._is_pure else None
        self._error = attempt.error and attempt.error.with_traceback(None)
        return None

    def _without_padding(self, given: list[Any], rows: np.ndarray, step: Step) -> dict[str, float]:
        if any(tensors.first_length(value) != step.batch_size for value in given):
            return {}
        real = tensors.map_tensors(lambda tensor: take_rows(tensor, rows), given)
        terms = tensors.parts(self._call(getattr(self._loss, "forward", self._loss), real))
        return hapi.named_losses([tensors.mean_of(term) for _, term in terms]) if terms else {}

    def _own_losses(self, given: list[Any], step: Step) -> Any:
        """Each sample's loss; or None, and a note of the reason."""
        if not self._has_unreduced:
            no_loss = "model.prepare() was given no loss"
            return self._say_why(step, no_loss if self._loss is None else _NO_REDUCTION)
        # Copied each time, since a callback may change the loss's settings.
        losses = self._call(hapi.unreduced(self._loss), given)
        if isinstance(losses, paddle.Tensor) and losses.shape[:1] == [step.batch_size]:
            return row_means(losses)
        if self._error is not None:
            error = format_error(self._error).rstrip(".")
            self._say_why(step, f'with reduction="none" the loss raised {error}')
        elif self._is_pure:
            is_tensor = isinstance(losses, paddle.Tensor)
            gave = f"the shape {list(losses.shape)}" if is_tensor else f"a {type(losses).__name__}"
            wanted = f"a row for each of {step.batch_size} samples"
            self._say_why(step, f'with reduction="none" the loss gave {gave}, and not {wanted}')
        return None

    def _per_sample(self, outputs: list[Any], labels: list[Any], step: Step) -> dict[str, Any]:
        """Whichever of loss, label and prediction there is one number of for each sample."""
        found: dict[str, Any] = {}
        size = step.batch_size
        if (losses := self._own_losses([*outputs, *labels], step)) is not None:
            found["loss"] = losses
        if not labels:
            return found
        output, label = outputs[0], labels[0]
        if not (isinstance(output, paddle.Tensor) and isinstance(label, paddle.Tensor)):
            return found
        scores = output.ndim == 2 and output.shape[0] == size and output.shape[1] > 1
        takes_classes = isinstance(self._loss, paddle.nn.CrossEntropyLoss)
        if math.prod(label.shape) == size:
            found["label"] = label
        elif scores and label.shape == output.shape and takes_classes:
            found["label"] = label.argmax(1)
        if math.prod(output.shape) == size:
            found["prediction"] = output
        elif scores and "label" in found:
            found["prediction"] = _highest(output)
        return found


def _on_host(tensor: Any) -> Any:
    return tensor.cpu() if isinstance(tensor, paddle.Tensor) else tensor


def _highest(scores: Any) -> Any:
    if tensors.on_host(scores):
        return tensors.peek(scores).argmax(1)
    return scores.astype("float32").argmax(1)


def row_means(values: Any) -> Any:
    """One number for each sample, from a tensor or an array whose first axis is the batch."""
    if math.prod(values.shape[1:]) == 1:
        return values
    return values.reshape([values.shape[0], -1]).astype("float32").mean(1)


def _as_tensors(given: Any) -> list[Any]:
    values = (value for value in nested.as_list(given) if value is not None)
    return [paddle.to_tensor(value) if isinstance(value, np.ndarray) else value for value in values]
