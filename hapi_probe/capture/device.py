"""Summaries computed on a device, with no operation that makes the host wait.

A small tensor is sent whole. A large one is taken in pieces, so that scratch memory is bounded. The
device sums each row of a piece in float32, and the host adds the rows up in float64.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.record import Digest, Entry, Summary
from hapi_probe.stats import fingerprint as fingerprints
from hapi_probe.stats import summary as summaries

# A piece and the three temporaries of its size that can be alive take under 128 MB.
_PIECE_BYTES = 24_000_000
_LONGEST_ROW, _SHORTEST_ROW = 1024, 16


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
        if (size := math.prod(tensor.shape)) <= summaries.EXACT_HISTOGRAM_VALUES:
            return transfer.add(tensor, functools.partial(setattr, entry, "whole"))
        parts, stride = _Parts(entry, size), summaries.sample_stride(size)
        if summaries.has_activity(entry.activation, tuple(tensor.shape), entry.unit_axis):
            for first, counts in _active_counts(tensor, entry):
                transfer.add(counts, functools.partial(parts.add_active, first))
        for start, piece in _pieces(tensor):
            if tensors.dtype_name(piece) in ("int32", "int64"):  # float32 would round their range
                transfer.add(paddle.stack([piece.min(), piece.max()]), parts.ranges.append)
            if -start % stride < piece.shape[0]:
                transfer.add(piece[-start % stride :: stride], parts.sample.append)
            for rows_of_piece in _as_rows(piece):
                numbers = _row_numbers(_as_floats(rows_of_piece))
                transfer.add(numbers, functools.partial(parts.add_rows, rows_of_piece.shape[1]))


def _piece_size(tensor: Any) -> int:
    name = tensors.dtype_name(tensor)
    return _PIECE_BYTES // max(4, tensors.numpy_dtype(name).itemsize)


def _pieces(tensor: Any, start: int = 0) -> Iterator[tuple[int, Any]]:
    """Flat parts in order, each with its place. To flatten a whole tensor could copy it."""
    size, most = math.prod(tensor.shape), _piece_size(tensor)
    if size <= most:
        yield start, tensor if tensor.ndim == 1 else tensor.reshape([-1])
        return
    shape, axis = tensor.shape, 0
    while (inner := math.prod(shape[axis + 1 :])) > most:
        axis += 1
    for outer in itertools.product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], most // inner):
            where = (*outer, slice(first, first + most // inner))
            piece = tensor[where].reshape([-1])
            yield start, piece
            start += piece.shape[0]


def _as_rows(flat: Any) -> Iterator[Any]:
    """One matrix if a row's length divides the size; else one, and the rest as a row."""
    size = flat.shape[0]
    if width := _row_width(size):
        yield flat.reshape([-1, width])
        return
    if whole := size - size % _LONGEST_ROW:
        yield flat[:whole].reshape([-1, _LONGEST_ROW])
    yield flat[whole:].reshape([1, -1])


@functools.lru_cache(maxsize=1024)
def _row_width(size: int) -> int:
    return next((n for n in range(_LONGEST_ROW, _SHORTEST_ROW, -1) if not size % n), 0)


def _as_floats(tensor: Any) -> Any:
    """float32, unless the user's own tensor shows that the device has float64."""
    tensor = tensor.abs() if tensor.is_complex() else tensor
    return (
        tensor if tensors.dtype_name(tensor) in ("float32", "float64") else tensor.astype("float32")
    )


@functools.cache
def _constant(value: float, dtype: Any, place: str) -> Any:
    return paddle.full([1], value, dtype)


def _row_numbers(values: Any) -> Any:
    """Seven numbers of each row, whose least finite value stands in for those that are not."""
    holes = values - values  # 0, or NaN for a value that is not finite
    nonfinite, marked = tensors.row_norms(holes, 0), values + holes
    del holes
    # fmin and fmax pass over a NaN.
    infinity = _constant(math.inf, values.dtype, str(values.place))
    low = paddle.fmin(marked, infinity).min(1, keepdim=True)
    filled = paddle.fmax(marked, low)
    del marked
    mean, magnitude = filled.mean(1, keepdim=True), tensors.row_norms(filled, 1)
    high = filled.max(1, keepdim=True)
    # Scaled, so that the squares neither overflow nor vanish.
    spread = tensors.row_norms((filled - mean) / magnitude, 2)
    nonzero = tensors.row_norms(values, 0)
    return paddle.concat([nonfinite, nonzero, low, high, mean, magnitude, spread], 1)


def _active_counts(tensor: Any, entry: Entry) -> Iterator[tuple[int, Any]]:
    """How often each unit of a piece is active, with the number of its first unit."""
    axis, shape, most = entry.unit_axis % tensor.ndim, tensor.shape, _piece_size(tensor)
    others = [n for n in range(tensor.ndim) if n != axis]
    steps = [max(1, most // math.prod(shape[n + 1 :])) for n in range(tensor.ndim)]
    low, high = summaries.ACTIVE_RANGES[entry.layer_class]
    for starts in itertools.product(*map(range, itertools.repeat(0), shape, steps)):
        spans = tuple(slice(start, start + step) for start, step in zip(starts, steps, strict=True))
        piece = _as_floats(tensor if math.prod(shape) <= most else tensor[spans])
        active = piece > _constant(low, piece.dtype, str(piece.place))
        if high < math.inf:
            active = active & (piece < _constant(high, piece.dtype, str(piece.place)))
        yield starts[axis], active.astype("float32").sum(others)


class _Parts:
    """What has arrived of a large tensor. Its last rows come last, and complete the digest."""

    def __init__(self, entry: Entry, size: int) -> None:
        self._entry, self._size = entry, size
        self._rows: list[np.ndarray] = []
        self._active: np.ndarray | None = None
        self._arrived = 0
        self.sample: list[np.ndarray] = []
        self.ranges: list[np.ndarray] = []

    def add_rows(self, width: int, numbers: np.ndarray) -> None:
        bad, nonzero, low, high, filled_mean, magnitude, spread = numbers.astype(np.float64).T
        with np.errstate(all="ignore"):
            # Take out the copies of `low`, which stood in for the values that are not finite.
            finite, is_flat = width - bad, ~(low < high)
            mean = np.where(is_flat, low, (filled_mean * width - bad * low) / finite)
            abs_mean = np.where(is_flat, abs(low), (magnitude - bad * abs(low)) / finite)
            squares = (spread * magnitude) ** 2 - bad * (low - filled_mean) ** 2
            variance = np.where(is_flat, 0, squares / finite - (mean - filled_mean) ** 2).clip(0)
        low, high = (np.where(finite > 0, bound, np.nan) for bound in (low, high))
        count = np.full_like(bad, width)
        columns = [count, low, high, mean, abs_mean, np.sqrt(variance), 1 - nonzero / width, bad]
        self._rows.append(np.stack(columns, 1))
        self._arrived += width * len(numbers)
        if self._arrived == self._size:
            self._finish(np.concatenate(self.sample))

    def add_active(self, first: int, counts: np.ndarray) -> None:
        if self._active is None:
            self._active = np.zeros(self._entry.shape[self._entry.unit_axis])
        self._active[first : first + len(counts)] += counts

    def _finish(self, sample: np.ndarray) -> None:
        merged = summaries.merge_summaries(np.concatenate(self._rows), np.zeros(1, np.intp))
        summary = Summary(*merged[0].tolist())
        summary = summary._replace(zero_share=round(summary.zero_share * self._size) / self._size)
        if self.ranges:
            summary = summary._replace(
                min=float(np.min(self.ranges)), max=float(np.max(self.ranges))
            )
        if summary.min == summary.max:
            summary = summary._replace(mean=summary.min, abs_mean=abs(summary.min), std=0.0)
        active = self._active
        if active is not None:
            active = (active / (self._size / len(active))).astype(np.float32)
        self._entry.digest = Digest(summary, summaries.histogram_of_sample(sample, summary), active)


@functools.cache
def _pattern(dtype: Any, place: str) -> Any:
    return paddle.to_tensor(fingerprints.PATTERN, dtype)


def fingerprint(tensor: Any, transfer: Transfer, deliver: Callable[[Any], None]) -> None:
    """Give `deliver` what `stats.fingerprint` would, once `transfer` has run."""
    tensor, size = tensor.detach(), math.prod(tensor.shape)
    if size <= tensors.LARGE_VALUES:
        return transfer.add(tensor, lambda values: deliver(fingerprints.fingerprint(values)))
    parts = fingerprints.InParts(size, deliver)
    with tensors.no_grad_eager():
        for start, piece in _pieces(tensor):
            # Only whole periods are summed here. The values around them are sent as they are.
            length = piece.shape[0]
            first = min(-start % fingerprints.PERIOD, length)
            last = length - (length - first) % fingerprints.PERIOD
            if first:
                transfer.add(piece[:first], parts.add_values)
            if first < last:
                periods = _as_floats(piece[first:last]).reshape([-1, fingerprints.PERIOD])
                sums = paddle.mv(periods, _pattern(periods.dtype, str(tensor.place)))
                transfer.add(tensors.row_norms(periods, 2), parts.add_norms)
                transfer.add(sums, parts.add_periods)
            if last < length:
                transfer.add(piece[last:], parts.add_values)
