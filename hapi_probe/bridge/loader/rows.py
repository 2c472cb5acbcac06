"""Which sample each row of a batch came from, and which rows are only padding."""

from __future__ import annotations

import collections
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from paddle.io import DistributedBatchSampler

from hapi_probe.bridge import nested, tensors

_VALUES_COMPARED = 32
# Rows count as in order once agreeing by chance is as unlikely as guessing this many bits.
_PROOF_BITS = 8


def as_indices(sampler_keys: Any) -> np.ndarray | None:
    """What a sampler gave as int64, or None where it gave keys of some other kind."""
    try:
        array = np.array(tensors.as_array(sampler_keys))
    except (ValueError, TypeError):
        return None
    return array.astype("int64") if array.dtype.kind in "iu" and array.ndim == 1 else None


def padding_of(sampler: Any) -> Iterator[np.ndarray | None]:
    """For each batch of the sampler's next pass, the rows that repeat a sample to fill a rank."""
    pads = getattr(type(sampler), "__iter__", None) is DistributedBatchSampler.__iter__
    if not pads or sampler.total_size <= len(sampler.dataset):
        return itertools.repeat(None)
    # The shuffle depends only on the epoch and the length, so a twin deals out the positions.
    size, twin = len(sampler.dataset), copy.copy(sampler)
    twin.dataset = range(sampler.total_size)
    return (np.array(dealt) >= size if max(dealt) >= size else None for dealt in twin)


def same_rows(made: np.ndarray, source: np.ndarray) -> bool:
    """Whether the values prove that each row of `made` comes from the same row of `source`.

    They do after scaling, casting, reshaping, transposing and cutting off either end.
    """
    if made.shape[:1] != source.shape[:1] or not (_has_numbers(made) and _has_numbers(source)):
        return False
    made, source = made.reshape(len(made), -1), source.reshape(len(source), -1)
    width = min(made.shape[1], source.shape[1])
    picks = _picks(width)
    if len(made) == 1 or np.array_equal(made, source):
        return True
    return (
        _keeps_order(made[:, picks], source[:, picks])
        or _keeps_order(made[:, picks - width], source[:, picks - width])
        or _keeps_order(_row_means(made), _row_means(source))
    )


def _has_numbers(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.ndim > 0 and array.size > 0


def _picks(width: int) -> np.ndarray:
    return np.linspace(0, width - 1, min(width, _VALUES_COMPARED)).astype(int)


def _row_means(rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return rows.mean(1, np.float64, keepdims=True)


def _keeps_order(made: np.ndarray, source: np.ndarray) -> bool:
    """Whether, column by column, the rows that are larger in `source` are so in `made`."""
    usable = np.isfinite(made).all(0) & np.isfinite(source).all(0)
    order = np.argsort(source[:, usable], axis=0, kind="stable")
    rises, own = (
        np.diff(np.take_along_axis(rows[:, usable].astype(np.float64), order, 0), axis=0)
        for rows in (made, source)
    )
    return bool(
        (rises >= 0).all() and not rises[own == 0].any() and (rises > 0).sum() >= _PROOF_BITS
    )


class RowOrder:
    """Follows samples through a user's `collate_fn` by their values, in every batch."""

    def __init__(self) -> None:
        self._reorders = False

    def find(self, samples: Sequence[Any], batch: Any) -> np.ndarray | None:
        """Each row's position in `samples` (-1 if unproven); None if rows were lost or added."""
        n = len(samples)
        arrays = [tensors.as_array(array) for array in tensors.arrays_in(batch)]
        arrays = [array for array in arrays if array.shape[:1] == (n,) and _has_numbers(array)]
        if not arrays or any(sample is None for sample in samples):
            return None
        pairs = list(_picked_values(samples, arrays))
        keys = [(_keys(before), _keys(after)) for before, after in pairs]
        # Only a field that reached the batch with its values says where each sample went.
        keys = [pair for pair in keys if sorted(pair[0]) == sorted(pair[1])]
        before, after = (
            [tuple(pair[side][i] for pair in keys) for i in range(n)] for side in (0, 1)
        )
        self._reorders |= before != after
        counts = collections.Counter(before)
        bits = (math.lgamma(n + 1) - sum(math.lgamma(c + 1) for c in counts.values())) / math.log(2)
        if not self._reorders and (
            bits >= _PROOF_BITS or any(_keeps_order(made, source) for source, made in pairs)
        ):
            return np.arange(n)
        position = {key: i for i, key in enumerate(before) if counts[key] == 1}
        return np.array([position.get(key, -1) for key in after])


def _picked_values(
    samples: Sequence[Any], arrays: list[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some values of each field of the samples, with those at the same positions in each array."""
    for column in zip(*(nested.fields(s, whole_lists=True) for s in samples), strict=False):
        values = [np.asarray(tensors.as_array(value)).reshape(-1) for _, value in column]
        if all(map(_has_numbers, values)):
            picks = _picks(min(value.size for value in values))
            before = np.array([value[picks] for value in values])
            for array in arrays:
                if array[0].size > picks[-1]:
                    yield before, array.reshape(len(array), -1)[:, picks]


def _keys(rows: np.ndarray) -> list[bytes]:
    with np.errstate(over="ignore"):
        return [row.tobytes() for row in rows.astype("float32")]
