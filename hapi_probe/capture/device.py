"""Summaries computed on a device, with no operation that makes the host wait."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.record import BINS, Digest, Entry, Summary
from hapi_probe.stats import fingerprint as fingerprints
from hapi_probe.stats import summary as summaries


def take_rows(tensor: Any, rows: np.ndarray) -> Any:
    """By slices, because an index tensor would have to be copied to the device."""
    if isinstance(tensor, np.ndarray):
        return tensor[rows]
    if not len(rows):
        return np.empty((0, *tensor.shape[1:]), tensors.numpy_dtype(tensors.dtype_name(tensor)))
    cuts = [0, *(np.flatnonzero(np.diff(rows) > 1) + 1), len(rows)]
    spans = [(int(rows[a]), int(rows[b - 1]) + 1) for a, b in itertools.pairwise(cuts)]
    return paddle.concat([tensor[start:stop] for start, stop in spans])


def digest(entry: Entry, tensor: Any, rows: np.ndarray | None, transfer: Transfer) -> None:
    """Set `entry.digest` once `transfer` has run; `rows` are the ones that count, or all."""
    with tensors.no_grad_eager():
        tensor = tensor.detach() if rows is None else take_rows(tensor.detach(), rows)
        if 0 in tensor.shape:
            entry.digest = summaries.digest(np.empty(0))
            return
        wide = _as_float64(tensor)
        numbers = [_statistics(wide.reshape([-1]))]
        if entry.activation in summaries.ACTIVE_RANGES and wide.ndim > 1:
            low, high = summaries.ACTIVE_RANGES[entry.layer_class]
            others = [axis for axis in range(wide.ndim) if axis != entry.unit_axis % wide.ndim]
            numbers.append(((wide > low) & (wide < high)).astype("float64").mean(others))
        deliver = functools.partial(_set_digest, entry, math.prod(tensor.shape))
        transfer.add(paddle.concat(numbers), deliver)


def _as_float64(tensor: Any) -> Any:
    return (tensor.abs() if tensor.is_complex() else tensor).astype("float64")


def _statistics(values: Any) -> Any:
    """Seven numbers, then how many sampled values fall in each bin."""
    finite = paddle.isfinite(values)
    count = finite.astype("float64").sum()

    def finite_or(other: float, chosen: Any = values) -> Any:
        return paddle.where(finite, chosen, paddle.full_like(values, other))

    low, high = finite_or(math.inf).min(), finite_or(-math.inf).max()
    clean = finite_or(0)
    mean = clean.sum() / count
    variance = finite_or(0, values - mean).square().sum() / count
    zeros = (values == 0).astype("float64").sum()
    scalars = paddle.stack([count, low, high, mean, clean.abs().sum() / count, variance, zeros])

    stride = summaries.sample_stride(values.shape[0])
    span = paddle.where(high > low, high - low, paddle.ones_like(low))
    bins = ((finite_or(0, values - low)[::stride] / span) * BINS).floor().clip(0, BINS - 1)
    # Not `histogram` or `bincount`: both read a result back to the host.
    counts = paddle.scatter_nd_add(
        paddle.zeros([BINS], "float64"),
        bins.astype("int64").reshape([-1, 1]),
        finite[::stride].astype("float64"),
    )
    return paddle.concat([scalars.reshape([-1]), counts])


def _set_digest(entry: Entry, size: int, numbers: np.ndarray) -> None:
    finite, low, high, mean, abs_mean, variance, zeros = numbers[:7].tolist()
    counts, active = numbers[7 : 7 + BINS], numbers[7 + BINS :]
    if not finite:
        low = high = math.nan
    elif low == high:
        mean, abs_mean, variance = low, abs(low), 0.0
        counts = np.histogram([low], summaries.bin_edges(low, high))[0]
    summary = Summary(size, low, high, mean, abs_mean, variance**0.5, zeros / size, size - finite)
    histogram = summaries.scaled_counts(np.append(0, counts.cumsum()), int(finite))
    entry.digest = Digest(summary, histogram, active.astype(np.float32) if len(active) else None)


def fingerprint(tensor: Any) -> Any:
    """As `stats.fingerprint`, whose weights are made here so that nothing is copied over."""
    with tensors.no_grad_eager():
        values = _as_float64(tensor.detach()).reshape([-1])
        periods = math.ceil(values.shape[0] / fingerprints.PERIOD)
        if missing := periods * fingerprints.PERIOD - values.shape[0]:
            values = paddle.concat([values, paddle.zeros([missing], "float64")])
        pattern = fingerprints.pattern(paddle.arange(1, fingerprints.PERIOD + 1, dtype="float64"))
        weights = fingerprints.period_weights(paddle.arange(1, periods + 1, dtype="float64"))
        projection = ((values.reshape([periods, -1]) * pattern).sum(1) * weights).sum()
        return paddle.stack([projection, values.square().sum().sqrt()])
