"""A step's metrics, from what backward was called on and what the network returned."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import paddle

from hapi_probe.bridge import nested, tensors
from hapi_probe.record import RESERVED_COLUMNS, is_learning_rate

_MOST_TERMS = 8


def number_of(tensor: paddle.Tensor) -> Any:
    """Its mean: a float, or a tensor where reading that would wait for the device."""
    if tensors.on_host(tensor):
        return tensors.mean_of(tensor)
    if math.prod(tensor.shape) == 1:
        return tensors.copy_of_number(tensor)
    with tensors.no_grad_eager():
        return tensor.detach().astype("float32").mean()


def of_losses(terms: Sequence[Any]) -> dict[str, Any]:
    """`loss` is the sum over a step's backward passes. A few of them are also kept one by one."""
    if len(terms) < 2:
        return {"loss": terms[0]} if terms else {}
    with tensors.no_grad_eager():
        alike = (t if isinstance(t, float) else t.astype("float32").reshape([]) for t in terms)
        total = functools.reduce(operator.add, alike)
    single = enumerate(terms) if len(terms) <= _MOST_TERMS else ()
    return {"loss": total, **{f"loss_{number}": term for number, term in single}}


def of_output(output: Any, rows: int) -> dict[str, Any]:
    """The single floating-point numbers that a network returned under a name."""
    found = {}
    for path, value in () if tensors.is_tensor(output) else nested.leaves(output):
        name = path[-1] if path else None
        if not isinstance(name, str) or name in RESERVED_COLUMNS or is_learning_rate(name):
            continue
        if not isinstance(value, paddle.Tensor) or "float" not in tensors.dtype_name(value):
            continue
        # In a batch of one, a single number may be that sample's prediction.
        is_single = not value.ndim or (value.shape == [1] and (rows != 1 or "loss" in name.lower()))
        if is_single and tensors.has_values(value):
            found[name] = number_of(value)
    return found
