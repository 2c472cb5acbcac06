"""Which of a call's inputs have a row for each sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from hapi_probe.bridge import tensors
from hapi_probe.bridge.loader.matching import same_rows
from hapi_probe.bridge.loader.recent import arrays_of
from hapi_probe.step import Call


def per_sample_inputs(call: Call) -> list[Any]:
    """Those as long as the batch. Where a sequence is that long too, not its positions or mask."""
    given = tensors.arrays_in([call.args, call.kwargs])
    found = [tensor for tensor in given if tensor.shape[0] == call.size]
    if len(found) < 2 or call.size < 2 or not any(call.size in t.shape[1:] for t in given):
        return found
    fields = [] if call.batch is None else arrays_of(call.batch)
    return [tensor for tensor in found if tensor.ndim > 2 or not _may_be_shared(tensor, fields)]


def goes_by_position(values: np.ndarray) -> bool:
    """Whether it counts up by one, or is constant along its diagonals, as a causal mask is."""
    if values.ndim == 1:
        return values.dtype.kind in "iuf" and bool((np.diff(values) == 1).all())
    is_square = values.shape == (len(values),) * 2 and bool((values != values[0]).any())
    return is_square and np.array_equal(values[1:, 1:], values[:-1, :-1])


def _may_be_shared(tensor: Any, fields: list[Any]) -> bool:
    """The loop may have made it for the whole batch, and so may a `collate_fn`."""
    values = tensors.as_array(tensor)
    alike = (tensors.as_array(field) for field in fields if tensors.count_of(field) == values.size)
    return goes_by_position(values) or (
        bool(fields) and not any(same_rows(values, field) for field in alike)
    )
