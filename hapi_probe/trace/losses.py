"""Read the labels that Paddle's losses are given, along with the loss and the predictions."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle
from paddle.nn import functional

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations import functions
from hapi_probe.bridge.operations.functions import ReturnedCall
from hapi_probe.bridge.transfer import DeviceQueue, Transfer
from hapi_probe.common.lines import line_of
from hapi_probe.loader.recent import arrays_of
from hapi_probe.rules.facts.losses import BINARY, CLASSES, VALUES, LossCall, Losses
from hapi_probe.step import Step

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
_MOST_SCORES = 1 << 20
_MOST_STEPS, _MOST_VALUES = 32, 1 << 22  # of what waits on a device


def watched_losses(modules: Iterable[Any]) -> list[tuple[Any, str, str]]:
    """Return the loss functions to wrap, including those that `modules` import by name."""
    squared = [(functional, "mse_loss"), (paddle.nn.MSELoss, "forward")]
    return functions.operations(" ".join(_KINDS)) + functions.with_imports(squared, modules)


class _Unread(NamedTuple):
    """The detached tensors of one call of a loss. Holding them runs nothing on a device."""

    loss: LossCall
    labels: paddle.Tensor
    version: int
    axis: int  # of the classes
    is_soft: bool  # the labels are probabilities
    scores: paddle.Tensor | None
    result: paddle.Tensor | None
    terms: int  # how many labels' losses the result adds up

    @property
    def size(self) -> int:
        return sum(
            tensors.count_of(t) for t in (self.labels, self.scores, self.result) if t is not None
        )

    def send(self, transfer: Transfer) -> None:
        """Add the labels, predictions and mean loss to `transfer`, which fills in `loss`."""
        wanted, labels = {}, self.labels
        with tensors.no_grad_eager():
            if self.is_soft:
                labels = labels.argmax(self.axis)
            wanted["labels"] = tensors.thinned(labels, _MOST_LABELS)
            if self.scores is not None:
                wanted["predictions"] = self.scores.argmax(self.axis).reshape([-1])
            if self.result is not None:
                wanted["mean"] = paddle.sum(self.result.astype("float32")) / self.terms
        for name, tensor in wanted.items():
            transfer.add(tensor, functools.partial(setattr, self.loss, name))


class LossReader:
    """Collects each watched step's calls of losses. Device values are read rarely, in bulk."""

    def __init__(self, queue: DeviceQueue) -> None:
        self._queue = queue
        self._calls: list[LossCall] = []
        self._steps: list[list[Losses]] = []
        self._unread = self._unread_values = 0  # the calls that are in the queue, and their size

    def reads(self, call: ReturnedCall) -> bool:
        """Return True if `call` is a call of a loss, and this step has room for another."""
        return call.name in _KINDS and len(self._calls) < _MOST_CALLS

    def add(self, step: Step, call: ReturnedCall, has_own_head: bool, made_by: str) -> None:
        """Note a call of a loss. Read its tensors now on the host, or queue them on a device."""
        kind, given = _KINDS[call.name], call.given
        scores, labels = given.get("input", call.first), given.get("label", ())
        if not all(
            isinstance(t, paddle.Tensor) and t.ndim and tensors.count_of(t)
            for t in (scores, labels)
        ):
            return
        axis = 1 if call.name == "nll_loss" else given.get("axis", -1)
        width = scores.shape[axis] if kind == CLASSES else 0
        is_soft = kind == CLASSES and bool(given.get("soft_label"))
        count = tensors.count_of(labels) // (width if is_soft else 1)
        batch = [] if step.batch is None else arrays_of(step.batch)
        loss = LossCall(
            kind,
            width,
            step.rows,
            ignored=given.get("ignore_index", -100) if kind == CLASSES else None,
            from_data=has_own_head or any(tensors.share_memory(labels, field) for field in batch),
            is_per_row=count == step.rows <= _MOST_LABELS,
            has_zeros=call.name == "cross_entropy",
            line=line_of(call.caller),
            made_by=made_by,
        )
        reduction = getattr(given.get("self"), "reduction", given.get("reduction", "mean"))
        is_weighted = any(given.get(name) is not None for name in ("weight", "pos_weight"))
        is_plain = not (is_soft or is_weighted or reduction == "none")
        is_mean = reduction == "mean" and call.name in ("nll_loss", "mse_loss", "forward")
        predicts = kind == CLASSES and loss.is_per_row and tensors.count_of(scores) <= _MOST_SCORES
        unread = _Unread(
            loss,
            labels.detach(),
            labels.inplace_version,
            axis,
            is_soft,
            scores.detach() if predicts else None,
            call.result.detach() if is_plain else None,
            1 if is_mean else count,
        )
        self._calls.append(loss)
        if tensors.on_host(labels) and tensors.on_host(scores):
            unread.send(Transfer())
        else:
            self._unread, self._unread_values = self._unread + 1, self._unread_values + unread.size
            self._queue.waiting.append(functools.partial(self._send, unread))

    def _send(self, unread: _Unread, transfer: Transfer) -> None:
        self._unread, self._unread_values = self._unread - 1, self._unread_values - unread.size
        if unread.labels.inplace_version == unread.version:
            unread.send(transfer)

    def end_step(self, kinds: Iterable[type], steps: int) -> None:
        """Keep the step's calls as one fact of each class in `kinds` that is a `Losses`."""
        calls, self._calls = self._calls, []
        if facts := [kind(steps, calls) for kind in kinds if issubclass(kind, Losses)]:
            self._steps.append(sorted(facts, key=lambda fact: type(fact).__name__))

    def take(self, *, waiting: bool) -> list[Losses]:
        """Return the facts of the steps that have ended, and forget them.

        If values are still on a device, return nothing until `waiting` is True or many are queued.
        """
        is_few = len(self._steps) < _MOST_STEPS and self._unread_values < _MOST_VALUES
        if self._unread and is_few and not waiting:
            return []
        steps, self._steps = self._steps, []
        if self._unread:
            self._queue.fetch()
        return [f for facts in steps for f in facts if all(c.labels is not None for c in f.calls)]
