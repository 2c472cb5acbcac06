"""Batches that the model takes without an error, and learns the wrong thing from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from hapi_probe.datacheck import datasets
from hapi_probe.datacheck.batch import Batch
from hapi_probe.datacheck.explain.model_errors import about_row, guilty_rows
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.model_trial import ModelTrial, TrialResult
from hapi_probe.datacheck.problem import Problem
from hapi_probe.errors import best_effort

_ELEMENTWISE = (paddle.nn.MSELoss, paddle.nn.L1Loss, paddle.nn.SmoothL1Loss)


class TriedBatch(NamedTuple):
    """A batch that the model took without an error."""

    trial: ModelTrial
    explainer: ReadErrorExplainer
    batch: Batch
    result: TrialResult
    is_first: bool


def nonfinite_values(
    explainer: ReadErrorExplainer, batch: Batch, effect: str, rows: Sequence[int] = ()
) -> Iterator[Problem]:
    """A problem for each sample that holds NaN or infinity, among `rows` if any are given."""
    lines = [effect, "Fix: fill in or drop such values, for example with np.nan_to_num."]
    for position, value in batch.arrays("f"):
        path, bad = batch.paths[position], ~np.isfinite(value)
        if not batch.has_rows(value):
            continue
        for row in np.flatnonzero(bad.reshape(len(bad), -1).any(1)).tolist():
            if rows and row not in rows:
                continue
            at = np.argwhere(np.atleast_1d(bad[row]))[0]
            found = np.atleast_1d(value[row])[tuple(at)]
            what = f"holds {'NaN' if np.isnan(found) else found}"
            what += f" at {at.tolist()}" if bad[row].size > 1 else ""
            details = {"lines": lines, "path": path, "code": "nonfinite-data", "cause": str(path)}
            yield about_row(explainer, batch, row, f"{what}, which is not finite.", **details)


def find_nonfinite_samples(tried: TriedBatch) -> list[Problem]:
    """The samples to blame, if the batch's loss or gradients are not finite."""
    trial, explainer, batch, result, _ = tried
    if result.finite or not (trial.is_like_the_step or batch.has_nonfinite):
        return []

    def spoils(batch: Batch) -> bool:
        return not trial.run(batch, check_gradients=True).finite

    def cleaned(keep: int | None) -> Batch:
        clean = batch
        for position, value in batch.arrays("f"):
            if position != keep:
                clean = clean.with_field(position, np.where(np.isfinite(value), value, 0.5))
        return clean

    effect = "It reaches the loss, and one step on it turns the weights into NaN."
    if trial.split != "train":
        effect = "It reaches the loss, which then says nothing about the model."
    if batch.has_nonfinite and not spoils(cleaned(None)):
        # The network may mask NaN in one field, or in some rows, and not in others.
        problems: list[Problem] = []
        for position, value in batch.arrays("f"):
            if not np.isfinite(value).all() and spoils(only := cleaned(position)):
                problems += nonfinite_values(explainer, only, effect, guilty_rows(only, spoils))
        return problems
    what = "makes the loss non-finite (NaN or infinity), while others in its batch do not."
    lines = ["Fix: look for an extreme value in it, or one outside the range that the loss takes."]
    rows = guilty_rows(batch, spoils)
    return [about_row(explainer, batch, row, what, lines=lines) for row in rows]


def broadcast_target(tried: TriedBatch) -> list[Problem]:
    trial, _, batch, result, is_first = tried
    loss = trial.feed.loss
    if not (is_first and loss) or len(result.outputs) != 1 or len(result.labels) != 1:
        return []
    prediction, target = result.outputs[0], result.labels[0]
    if not isinstance(prediction, paddle.Tensor) or prediction.shape == target.shape:
        return []
    try:
        joint = list(np.broadcast_shapes(tuple(prediction.shape), tuple(target.shape)))
    except ValueError:
        return []
    same_size = np.prod(prediction.shape) == np.prod(target.shape)
    if same_size and np.prod(joint) == np.prod(target.shape):
        return []
    if type(loss) not in _ELEMENTWISE and not (
        same_size and trial.forked and _pairs_all(trial, prediction, target)
    ):
        return []
    what = f"makes a target of shape {list(target.shape)}"
    what += f", but the prediction has the shape {list(prediction.shape)}."
    effect = "compares each prediction with every target" if same_size else "repeats the smaller"
    lines = [
        f"The loss, {datasets.name_of(loss)}, broadcasts them to {joint}, and so {effect}.",
        f"Fix: give each sample's target the shape {list(prediction.shape)[1:]}.",
    ]
    return [Problem(what, lines, path=batch.paths[batch.inputs])]


def _pairs_all(trial: ModelTrial, prediction: paddle.Tensor, target: paddle.Tensor) -> bool:
    """Whether the loss ignores which target goes with which row, until the shapes are equal."""
    loss: Any = trial.feed.loss
    rows = np.linspace(0.1, 0.9, int(np.prod(prediction.shape)))
    guess = paddle.to_tensor(rows.reshape(prediction.shape)).astype(prediction.dtype)

    def minds_order(shape: list[int]) -> bool:
        values = []
        for labels in (rows > 0.5, rows[::-1] > 0.5):
            labels = paddle.to_tensor(labels.reshape(shape)).astype(target.dtype)
            value = loss(guess, labels)
            values.append(float(np.mean(np.array(value[0] if isinstance(value, list) else value))))
        return not np.isclose(values[0], values[1], rtol=1e-4)

    with best_effort("trying the loss on other shapes", expected=True), paddle.no_grad():
        return not minds_order(target.shape) and minds_order(prediction.shape)
    return False
