"""Rebuild the step of a plain loop that failed, so that it can be explained as one of `fit`."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import nested, tensors
from hapi_probe.bridge.hapi import ModelInputs
from hapi_probe.bridge.loader.matching import same_rows
from hapi_probe.bridge.nested import Path
from hapi_probe.datacheck.batch import Batch, keys_of
from hapi_probe.step import Call, LoadedBatch

_OPERATIONS = ("paddle.nn.functional.", "paddle.tensor.")


class _Fields:
    """Gathers the tensors of a step that are made from the fields of its batch."""

    def __init__(self, batch: LoadedBatch) -> None:
        arrays = ((path, tensors.as_array(value)) for path, value in nested.fields(batch.value))
        self._fields = [(path, a) for path, a in arrays if isinstance(a, np.ndarray)]
        self._rows = batch.size
        self.values: list[np.ndarray] = []
        self.paths: list[Path] = []

    def bind(self, function: Any, arguments: Any) -> Callable[..., Any] | None:
        """`function(*arguments[0], **arguments[1])`, as a function of the fields among them."""
        first = len(self.values)
        positions = {
            id(t): n for _, t in tensors.parts(arguments) if (n := self._add(t)) is not None
        }
        if not (count := len(self.values) - first):
            return None

        def call(*given: paddle.Tensor) -> Any:
            def replaced(tensor: Any) -> Any:
                if id(tensor) not in positions:
                    return tensor.detach() if isinstance(tensor, paddle.Tensor) else tensor
                new = given[positions[id(tensor)] - first - count]
                return new if tensor.shape[0] == self._rows else new.reshape(tensor.shape)

            args, kwargs = tensors.map_tensors(replaced, arguments)
            return function(*args, **kwargs)

        call.__name__ = getattr(function, "__name__", type(function).__name__)
        return call

    def _add(self, tensor: Any) -> int | None:
        if (
            not getattr(tensor, "stop_gradient", False)
            or not tensor.ndim
            or tensor.shape[0] % self._rows
        ):
            return None
        values = tensor.numpy()
        rows = values if len(values) == self._rows else values.reshape(self._rows, -1)  # flattened
        for path, field in self._fields:
            fits = self._rows > 1 or rows.size == field.size
            if (fits and same_rows(rows, field)) or _has_labels_of(rows, field):
                self.values.append(rows)
                self.paths.append(path)
                return len(self.values) - 1
        return None


def _has_labels_of(rows: np.ndarray, field: np.ndarray) -> bool:
    """Whether each row holds only integers of the field's row, resized, shifted or repeated."""
    if rows.dtype.kind != "i" or field.dtype.kind not in "iu" or field.shape[:1] != rows.shape[:1]:
        return False
    return all(np.isin(row, own).all() for row, own in zip(rows, field, strict=True))


def rebuild(call: Call, error: Exception) -> tuple[ModelInputs, Batch] | None:
    """The network's call, and the operation of Paddle's that failed after it in place of a loss."""
    if call.batch is None or call.batch.value is None or call.partial or not call.batch.size:
        return None
    fields = _Fields(call.batch)
    if (forward := fields.bind(call.layer, (call.args, call.kwargs))) is None:
        return None
    feed = ModelInputs(call.layer, len(fields.values), call=forward)
    if call.frame is None:  # the network has returned
        failed = _failed_operation(error)
        feed.loss = None if failed is None else fields.bind(failed[0], ((), failed[1]))
        if feed.loss is None:
            return None
    return feed, Batch(fields.values, fields.paths, feed.inputs, keys_of(call.batch))


def _failed_operation(error: Exception) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """The outermost of Paddle's functions on the traceback, with its arguments as they are now."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        function = frame.f_globals.get(frame.f_code.co_name)
        if str(frame.f_globals.get("__name__")).startswith(_OPERATIONS) and callable(function):
            names = inspect.getargs(frame.f_code).args
            return function, {
                name: frame.f_locals[name] for name in names if name in frame.f_locals
            }
    return None
