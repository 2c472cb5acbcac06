"""Each sample's own loss, label and prediction, from a hapi step."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.hapi import named_losses
from hapi_probe.bridge.state import untouched
from hapi_probe.capture.device import take_rows
from hapi_probe.step import Step


def unreduced(loss: Any) -> Callable[..., Any] | None:
    """The loss with `reduction="none"`, if it has that option."""
    if isinstance(loss, paddle.nn.Layer):
        for attribute in ("reduction", "_reduction"):
            if isinstance(vars(loss).get(attribute), str):
                twin = copy.copy(loss)
                vars(twin)[attribute] = "none"
                return twin.forward
    elif loss is not None:
        with contextlib.suppress(TypeError, ValueError):
            if "reduction" in inspect.signature(loss).parameters:
                return functools.partial(loss, reduction="none")
    return None


def per_sample(step: Step, sample_loss: Callable[..., Any] | None) -> dict[str, Any]:
    """Whichever of the three there is one number of for each sample."""
    outputs, size = _as_tensors(step.outputs), step.batch_size
    found: dict[str, Any] = {}
    with tensors.no_grad_eager():
        labels = _as_tensors(step.labels)
        if not (size and labels and outputs):
            return found
        if sample_loss is not None:
            # A loss may not support what it offers.
            with contextlib.suppress(Exception), _without_trace(step, sample_loss):
                losses = sample_loss(*outputs, *labels)
                if losses.shape[:1] == [size]:
                    found["loss"] = row_means(losses)
        output, label = outputs[0], labels[0]
        if not (isinstance(output, paddle.Tensor) and isinstance(label, paddle.Tensor)):
            return found
        scores = output.ndim == 2 and output.shape[0] == size and output.shape[1] > 1
        owner = getattr(sample_loss, "__self__", None)
        if math.prod(label.shape) == size:
            found["label"] = label
        elif (
            scores and label.shape == output.shape and isinstance(owner, paddle.nn.CrossEntropyLoss)
        ):
            found["label"] = label.argmax(1)
        if math.prod(output.shape) == size:
            found["prediction"] = output
        elif scores and "label" in found:
            found["prediction"] = _highest(output)
    return found


def _highest(scores: Any) -> Any:
    if tensors.on_host(scores):
        return tensors.peek(scores).argmax(1)
    return scores.astype("float32").argmax(1)


def row_means(values: Any) -> Any:
    """One number for each sample, from a tensor or an array whose first axis is the batch."""
    if math.prod(values.shape[1:]) == 1:
        return values
    return values.reshape([values.shape[0], -1]).astype("float32").mean(1)


def losses_without_padding(step: Step, loss: Any) -> dict[str, float]:
    """The loss of the rows that are not a distributed sampler's repeats."""
    assert step.padding is not None
    rows = np.flatnonzero(~step.padding)
    with contextlib.suppress(Exception), tensors.no_grad_eager(), _without_trace(step, loss):
        given = [*_as_tensors(step.outputs), *_as_tensors(step.labels)]
        if len(rows) and all(value.shape[:1] == [step.batch_size] for value in given):
            terms = loss(*(take_rows(value, rows) for value in given))
            return named_losses([term.mean().item() for _, term in tensors.parts(terms)])
    return {}


@contextlib.contextmanager
def _without_trace(step: Step, loss: Any) -> Iterator[None]:
    """For calling the loss again: a user's own may draw random numbers, or keep state."""
    source = getattr(loss, "__self__", getattr(loss, "func", loss))
    with contextlib.ExitStack() as stack:
        if not getattr(source, "__module__", "").startswith("paddle."):
            if step.loader is not None:
                stack.enter_context(step.loader.paused())
            stack.enter_context(untouched(source if isinstance(source, paddle.nn.Layer) else None))
        yield


def _as_tensors(given: Any) -> list[Any]:
    values: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    return [
        paddle.to_tensor(v) if isinstance(v, np.ndarray) else v for v in values if v is not None
    ]
