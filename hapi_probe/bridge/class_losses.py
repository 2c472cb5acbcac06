"""Notice the scores and the labels that Paddle's losses over classes are given."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import paddle

from hapi_probe.bridge.watcher import Watcher

# For each operation, whether its scores are probabilities; None if its fourth argument says not.
_OPERATIONS = {
    "cross_entropy_with_softmax": None,
    "nll_loss": False,
    "sigmoid_cross_entropy_with_logits": False,
    "bce_loss": True,
}
_BINARY = ("sigmoid_cross_entropy_with_logits", "bce_loss")
_LEAST_PROBABILITY = 1e-12


def watch_class_losses(watcher: Watcher, on_loss: Callable[[Any, Any, bool], None]) -> None:
    """Call `on_loss(scores, labels, are_probabilities)` after each such loss that has a gradient.

    The scores are `[rows, classes]`, or those of the second class of two: `[rows]` or `[rows, 1]`.
    """

    def around(name: str, operation: Any, /, *args: Any, **named: Any) -> Any:
        result = operation(*args, **named)
        if len(args) > 1 and not args[0].stop_gradient and (shape := args[0].shape):
            is_one_column = len(shape) == 1 or (len(shape) == 2 and shape[1] == 1)
            if is_one_column if name in _BINARY else len(shape) == 2 and shape[1] > 1:
                are_probabilities = _OPERATIONS[name]
                on_loss(
                    args[0],
                    args[1],
                    not args[3] if are_probabilities is None else are_probabilities,
                )
        return result

    for name in _OPERATIONS:
        watcher.wrap(paddle._C_ops, name, functools.partial(around, name))


def classes_of(labels: paddle.Tensor) -> paddle.Tensor:
    """Return each row's class as a float, or -1 where soft labels mix several classes."""
    labels = labels.astype("float32").reshape([labels.shape[0], -1])
    if (count := labels.shape[1]) == 1:
        return labels.flatten()
    highest, lowest = labels.max(1), labels.min(1)
    is_one_class = (labels.sum(1) - highest - (count - 1) * lowest).abs() < 1e-3
    best = labels.argmax(1).astype("float32")
    return paddle.where(is_one_class & (highest > lowest), best, paddle.full_like(best, -1))


def margins_of(scores: paddle.Tensor, classes: paddle.Tensor, are_probabilities: bool) -> Any:
    """Return each row's margin, and its best class beside its own. A row without a class has -inf.

    No label indexes anything: one that is out of range would end a GPU's context.
    """
    scores = scores.astype("float32").reshape([scores.shape[0], -1])
    if scores.shape[1] == 1:
        scores = paddle.concat([1 - scores if are_probabilities else scores * 0, scores], 1)
    if are_probabilities:
        scores = scores.clip(min=_LEAST_PROBABILITY).log()
    is_own = paddle.arange(scores.shape[1], dtype="float32") == classes[:, None]
    lowest = paddle.full([1], -math.inf, "float32")
    own, others = paddle.where(is_own, scores, lowest), paddle.where(is_own, lowest, scores)
    return own.max(1) - others.max(1), others.argmax(1).astype("float32")
