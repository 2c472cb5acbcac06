"""Nested samples and batches, taken apart the way Paddle takes them apart."""

from __future__ import annotations

import contextlib
import numbers
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

Path = tuple[Any, ...]
TEXT = (str, bytes)
ARRAYS = (np.ndarray, paddle.Tensor)
_StaticTensor = getattr(paddle.base.core, "DenseTensor", None) or paddle.base.core.LoDTensor

_TENSOR_DTYPES = frozenset(
    np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
)


def leaves(tree: Any, *, whole_lists: bool = False, path: Path = ()) -> list[tuple[Path, Any]]:
    """Each value with its path, in the order in which hapi feeds them: dict keys sorted.

    With `whole_lists`, an inner list of numbers or strings is one value.
    """
    if isinstance(tree, ARRAYS):
        return [(path, tree)]
    if isinstance(tree, Mapping):
        try:
            keys: Any = sorted(tree)
        except TypeError:
            keys = list(tree)
    elif isinstance(tree, (list, tuple)) and not (whole_lists and path and _is_plain(tree)):
        keys = range(len(tree))
    else:
        return [(path, tree)]
    return [
        leaf for k in keys for leaf in leaves(tree[k], whole_lists=whole_lists, path=(*path, k))
    ]


def _is_plain(values: Sequence[Any]) -> bool:
    return not values or isinstance(values[0], (numbers.Number, *TEXT))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, in plain lists and dicts, with `function` applied to each value."""
    if isinstance(tree, Mapping):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [mapped(function, value) for value in tree]
    return function(tree)


def to_numpy(value: Any) -> Any:
    """A tensor of either graph mode as an array; anything else as it is."""
    if isinstance(value, paddle.Tensor):
        return value.numpy()
    return np.array(value) if isinstance(value, _StaticTensor) else value


def row_count(batch: Any) -> int | None:
    """The length of the batch's first array."""
    for _, value in leaves(batch):
        shape = getattr(value, "shape", None)
        if shape is not None:
            shape = shape() if callable(shape) else shape
            return int(shape[0]) if len(shape) else None
    return None


def require_deliverable(batch: Any, *, between_processes: bool) -> None:
    """Raise here what would kill a worker, or leave the loader waiting for a lost batch."""
    for _, value in leaves(batch):
        if isinstance(value, np.ndarray):
            if value.dtype not in _TENSOR_DTYPES:
                _StaticTensor().set(value, paddle.CPUPlace())
        elif between_processes and not isinstance(value, (paddle.Tensor, numbers.Number, *TEXT)):
            pickle.dumps(value)


def require_stackable(samples: Sequence[Any]) -> None:
    """Default collation stacks a field as tensors if the first is one; on anything else among
    them, Paddle 2.6 crashes the process."""
    first = samples[0] if samples else None
    if isinstance(first, paddle.Tensor):
        for other in samples:
            if not isinstance(other, paddle.Tensor):
                raise TypeError(f"a Tensor cannot be stacked with a {type(other).__name__}")
    elif isinstance(first, (Mapping, list, tuple)):
        for key in first if isinstance(first, Mapping) else range(len(first)):
            if isinstance(first[key], (paddle.Tensor, Mapping, list, tuple)):
                # Samples that lack the field are left for Paddle to refuse.
                with contextlib.suppress(LookupError):
                    require_stackable([sample[key] for sample in samples])
