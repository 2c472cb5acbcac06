"""Run one batch through the network, the loss and the backward pass, and see what happens."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge.batches import Path, leaves
from hapi_probe.bridge.feed import ModelInputs, vocabulary


@dataclasses.dataclass
class Batch:
    """A batch as hapi sees it: a flat list of values, of which the first `inputs` are inputs."""

    values: list[Any]
    paths: list[Path]
    inputs: int
    keys: list[Any] | None = None  # of each row

    @classmethod
    def of(cls, tree: Any, inputs: int, keys: list[Any] | None = None) -> Batch:
        parts = leaves(tree)
        batch = cls([value for _, value in parts], [path for path, _ in parts], inputs, keys)
        if keys is not None and len(keys) == 1:  # a dataset whose samples are whole batches
            batch.keys = keys * batch.rows
        return batch

    @property
    def rows(self) -> int:
        arrays = (v for v in self.values if isinstance(v, np.ndarray) and v.ndim)
        return next(map(len, arrays), 0)

    def has_rows(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.ndim > 0 and len(value) == self.rows

    def key(self, row: int) -> Any:
        return self.keys[row] if self.keys is not None and len(self.keys) == self.rows else None

    def taking(self, rows: Any) -> Batch:
        values = [value[rows] if self.has_rows(value) else value for value in self.values]
        return dataclasses.replace(self, values=values, keys=None)

    def with_field(self, position: int, value: Any) -> Batch:
        return dataclasses.replace(
            self, values=[*self.values[:position], value, *self.values[position + 1 :]]
        )

    def with_fields(self, positions: list[int]) -> Batch:
        values, paths = [self.values[i] for i in positions], [self.paths[i] for i in positions]
        return dataclasses.replace(self, values=values, paths=paths)

    def arrays(self, kinds: str) -> Iterator[tuple[int, np.ndarray]]:
        for position, value in enumerate(self.values):
            if isinstance(value, np.ndarray) and value.dtype.kind in kinds:
                yield position, value


class OutOfRange(ValueError):
    """Raised ahead of a kernel that would read out of bounds, or abort on a GPU."""

    def __init__(self, values: np.ndarray, size: int, layer: Any = None) -> None:
        super().__init__(f"{values[0]} is outside the range 0 to {size - 1}")
        self.values, self.size, self.layer = values, size, layer


@dataclasses.dataclass
class TrialResult:
    """`stage` is how far it got: "feed", "network", "loss", "backward" or "metric"."""

    stage: str = "feed"
    error: Exception | None = None
    outputs: list[Any] = dataclasses.field(default_factory=list)
    labels: list[Any] = dataclasses.field(default_factory=list)
    finite: bool = True
    past_a_weight: bool = False  # a layer with parameters had accepted the data


class ModelTrial:
    """The model of one split, for as long as `running()` lasts."""

    def __init__(
        self, feed: ModelInputs, split: str, *, forked: bool, beat: Callable[[], None]
    ) -> None:
        self.feed, self.split, self.forked, self.beat = feed, split, forked, beat
        self.names = {id(layer): name for name, layer in feed.network.named_sublayers()}
        self._result = TrialResult()

    @contextlib.contextmanager
    def running(self) -> Iterator[ModelTrial]:
        network = self.feed.network
        with self.feed.on_the_side(forked=self.forked), contextlib.ExitStack() as hooks:
            network.train() if self.split == "train" else network.eval()
            for layer in network.sublayers(include_self=True):
                if vocabulary(layer) is not None:
                    hooks.callback(layer.register_forward_pre_hook(_check_ids).remove)
                if layer.parameters(include_sublayers=False):
                    hooks.callback(layer.register_forward_post_hook(self._passed).remove)
            yield self

    def _passed(self, layer: Any, inputs: Any, outputs: Any) -> None:
        self._result.past_a_weight = True

    def run(self, batch: Batch, *, gradients: bool = False) -> TrialResult:
        """With `gradients`, these too must be finite for the result to be."""
        self.beat()
        self._result = result = TrialResult()
        try:
            with paddle.set_grad_enabled(self.split == "train"):
                self._run(batch, result, gradients)
        except Exception as error:
            result.error = error
        return result

    def _run(self, batch: Batch, result: TrialResult, gradients: bool) -> None:
        feed, trains = self.feed, self.split == "train"
        judged = self.split != "predict" and bool(feed.loss or feed.metrics)
        batch.values[0].shape[0]  # hapi takes the batch size from it
        used = batch.values if judged else batch.values[: batch.inputs]
        tensors = [paddle.to_tensor(value) for value in used]
        result.stage, result.labels = "network", tensors[batch.inputs :]
        with paddle.amp.auto_cast(**feed.amp) if trains else contextlib.nullcontext():
            result.outputs = _listed(feed.network(*tensors[: batch.inputs]))
        if not judged:
            return
        given = [*result.outputs, *result.labels]
        if feed.loss:
            result.stage = "loss"
            _check_labels(feed.loss, given)
            losses = _listed(feed.loss(*given))
            result.finite = all(map(_is_finite, losses))
            if trains:
                result.stage = "backward"
                found = feed.gradients(paddle.add_n(losses), forked=self.forked)
                result.finite &= not gradients or all(map(_is_finite, found))
        result.stage = "metric"
        for metric in feed.metrics:
            if not self.forked:
                try:
                    metric = copy.deepcopy(metric)
                except Exception:
                    continue
            metric.update(*(np.array(part) for part in _listed(metric.compute(*given))))

    def failing_layer(self, error: BaseException) -> tuple[str, Any, list[Any]] | None:
        """The innermost sublayer on the traceback, with its name and inputs."""
        found = None
        for frame, _ in traceback.walk_tb(error.__traceback__):
            names = frame.f_locals
            if frame.f_code.co_name == "__call__" and id(names.get("self")) in self.names:
                given = names.get("inputs", ())
                found = (self.names[id(names["self"])], names["self"], list(given))
        return found


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _is_finite(tensor: Any) -> bool:
    return bool(np.isfinite(tensor.detach().astype("float64").numpy()).all())


def _require_range(ids: Any, size: int, layer: Any = None, ignored: int | None = None) -> None:
    values = ids.numpy()
    if values.dtype.kind == "i":
        bad = values[((values < 0) | (values >= size)) & (values != ignored)]
        if bad.size:
            raise OutOfRange(bad, size, layer)


def _check_ids(layer: Any, inputs: tuple[Any, ...]) -> None:
    if inputs and isinstance(inputs[0], paddle.Tensor):
        _require_range(inputs[0], vocabulary(layer) or 0, layer)


def _check_labels(loss: Any, given: list[Any]) -> None:
    if type(loss) is not paddle.nn.CrossEntropyLoss or loss.soft_label or len(given) != 2:
        return
    scores, labels = given
    if isinstance(scores, paddle.Tensor) and scores.ndim > 1:
        classes = scores.shape[loss.axis]
        if np.prod(labels.shape) * classes == np.prod(scores.shape):
            _require_range(labels, classes, None, loss.ignore_index)
