"""A step as it is needed to run it again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.rng import RngState


class SavedCall(NamedTuple):
    """A call of the network, or of one of several."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rng: RngState
    amp: dict[str, Any] | None


@dataclass
class SavedStep:
    """`loss` takes the last call's outputs and then the labels; a plain loop's is not known."""

    network: Any
    calls: list[SavedCall]
    labels: list[Any]
    loss: Any
    batch_size: int
    indices: list[int] | None = None

    def samples(self, rows: list[int]) -> list[int]:
        """The rows' indices in the dataset, where those are known."""
        known = self.indices or []
        return sorted({known[row] for row in rows if row < len(known) and known[row] >= 0})

    def of_rows(self, rows: list[int]) -> SavedStep:
        """The batch filled with these rows over and over, so that every shape stays the same."""
        order = np.resize(rows, self.batch_size)

        def pick(tensor: Any) -> Any:
            if list(tensor.shape[:1]) != [self.batch_size]:
                return tensor
            return like(tensor, tensors.to_numpy(tensor)[order])

        calls = [
            call._replace(args=mapped(call.args, pick), kwargs=mapped(call.kwargs, pick))
            for call in self.calls
        ]
        return dataclasses.replace(self, calls=calls, labels=mapped(self.labels, pick))


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A nested value with `change` applied to each tensor; the same object if none changed."""
    if tensors.is_tensor(value):
        return change(value)
    if isinstance(value, dict):
        old = dict(value)
    elif isinstance(value, list | tuple):
        old = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        old = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    else:
        return value
    new = {key: mapped(item, change) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    if isinstance(value, dict):
        return new
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(new.values())
    return dataclasses.replace(value, **new)


def like(tensor: Any, values: np.ndarray) -> Any:
    """The values in the tensor's kind and type."""
    if isinstance(tensor, np.ndarray):
        return values.astype(tensor.dtype)
    return as_tensor(values, tensors.dtype_name(tensor))


def as_tensor(values: np.ndarray, dtype: str) -> Any:
    tensor = paddle.to_tensor(values)
    return tensor if tensors.dtype_name(tensor) == dtype else tensor.astype(dtype)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def nonfinite_values(tensor: Any) -> np.ndarray | None:
    """The tensor's values, if any of them is NaN or infinite."""
    if not tensors.has_values(tensor) or "float" not in tensors.dtype_name(tensor):
        return None
    values = tensors.to_numpy(tensors.dense(tensor))
    return None if np.isfinite(values).all() else values


def has_nonfinite(value: Any) -> bool:
    return any(nonfinite_values(tensor) is not None for _, tensor in tensors.parts(value))
