"""Read the labels as they flow into Paddle's losses, with the loss and the predictions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional

from hapi_probe.bridge import functions, tensors
from hapi_probe.bridge.functions import FunctionCall
from hapi_probe.bridge.loader.recent import arrays_of
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.step import Step

CLASSES, BINARY, VALUES = "classes", "binary", "values"
_KINDS = {
    "cross_entropy": CLASSES,
    "nll_loss": CLASSES,
    "binary_cross_entropy": BINARY,
    "binary_cross_entropy_with_logits": BINARY,
    "mse_loss": VALUES,
    "forward": VALUES,  # MSELoss does not call the function
}
_MOST_LABELS = 65_536
_MOST_CALLS = 8  # of a step
_MOST_WAITING = 64  # steps whose labels are still on a device


def watched_losses(modules: Iterable[Any]) -> list[tuple[Any, str, str]]:
    squared = [(functional, "mse_loss"), (paddle.nn.MSELoss, "forward")]
    return functions.operations(" ".join(_KINDS)) + functions.with_imports(squared, modules)


@dataclass
class SeenLoss:
    """One call of a loss."""

    mode: str
    kind: str
    width: int  # the number of classes, or 0
    rows: int  # of the step's batch
    ignored: int | None  # the label that does not count
    from_data: bool  # the labels are the batch's own, or are meant for a layer that is trained
    is_per_row: bool  # there is one label for each sample
    has_zeros: bool  # its mean is over the ignored labels too
    labels: Any = None  # flat, and thinned out if they are many
    mean: Any = None  # of the labels' losses, unless those are weighted, smoothed or not reduced
    predictions: Any = None  # the class with the highest score, if `is_per_row`

    @property
    def stream(self) -> tuple[str, int]:
        """The same for the calls that judge the same thing."""
        return self.kind, self.width

    def counted(self) -> np.ndarray:
        return self.labels if self.ignored is None else self.labels[self.labels != self.ignored]

    def mean_of_counted(self) -> float:
        """Cross-entropy gives a loss of 0 for each ignored label."""
        share = len(self.counted()) / len(self.labels) if self.has_zeros else 1
        return float(self.mean.item()) / (share or 1)

    def classes(self) -> np.ndarray | None:
        """The labels that count, if they are whole classes."""
        labels = self.counted()
        is_whole = self.kind == CLASSES or (self.kind == BINARY and np.isin(labels, (0, 1)).all())
        return labels.astype(np.int64) if is_whole else None


class LossReader:
    """Collects the calls of each watched step, and gives them out once they are on the host."""

    def __init__(self) -> None:
        self._calls: list[SeenLoss] = []
        self._steps: list[list[SeenLoss]] = []
        self._transfer = Transfer()
        self._on_device = False

    def reads(self, call: FunctionCall) -> bool:
        return call.name in _KINDS and len(self._calls) < _MOST_CALLS

    def add(self, step: Step, call: FunctionCall, has_own_head: bool) -> None:
        kind, given = _KINDS[call.name], call.given
        scores, labels = given.get("input", call.first), given.get("label", ())
        if not all(isinstance(t, paddle.Tensor) and math.prod(t.shape) for t in (scores, labels)):
            return
        axis = 1 if call.name == "nll_loss" else given.get("axis", -1)
        width = scores.shape[axis] if kind == CLASSES and scores.ndim else 0
        batch = [] if step.batch is None else arrays_of(step.batch)
        from_data = has_own_head or any(tensors.share_memory(labels, field) for field in batch)
        is_soft = kind == CLASSES and labels.is_floating_point()
        with tensors.no_grad_eager():
            labels = labels.argmax(axis) if is_soft else labels
            ignored = given.get("ignore_index", -100) if kind == CLASSES else None
            is_per_row = math.prod(labels.shape) == step.rows <= _MOST_LABELS
            seen = SeenLoss(
                step.mode,
                kind,
                width,
                step.rows,
                ignored,
                from_data,
                is_per_row,
                call.name == "cross_entropy",
            )
            wanted = {"labels": tensors.thinned(labels, _MOST_LABELS)}
            if kind == CLASSES and is_per_row:
                wanted["predictions"] = scores.detach().argmax(axis).reshape([-1])
            if not is_soft and (mean := _mean(call, labels)) is not None:
                wanted["mean"] = mean
        for name, tensor in wanted.items():
            self._on_device |= not tensors.on_host(tensor)
            self._transfer.add(tensor, functools.partial(setattr, seen, name))
        self._calls.append(seen)

    def end_step(self) -> None:
        if self._calls:
            self._steps.append(self._calls)
            self._calls = []

    def take(self, *, waiting: bool) -> list[list[SeenLoss]]:
        """The ended steps' calls. Those on a device come only with `waiting`, or once many."""
        if self._on_device and not waiting and len(self._steps) < _MOST_WAITING:
            return []
        steps, self._steps, self._on_device = self._steps, [], False
        self._transfer.run()
        return steps


def _mean(call: FunctionCall, labels: paddle.Tensor) -> paddle.Tensor | None:
    given, result = call.given, call.result
    reduction = getattr(given.get("self"), "reduction", given.get("reduction", "mean"))
    if reduction == "none" or any(given.get(name) is not None for name in ("weight", "pos_weight")):
        return None
    total = result.detach().astype("float32").sum()
    is_mean = reduction == "mean" and call.name in ("nll_loss", "mse_loss", "forward")
    return total if is_mean else total / math.prod(labels.shape)
