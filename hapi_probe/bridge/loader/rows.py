"""Which sample each row of a batch came from, and which rows are only padding."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from paddle.io import DistributedBatchSampler

from hapi_probe.bridge.batches import leaves, to_numpy

_VALUES_COMPARED = 32
_PROOFS_FOR_TRUST = 8


def as_indices(sampler_keys: Any) -> np.ndarray | None:
    """What a sampler gave as int64, or None where it gave keys of some other kind."""
    try:
        array = np.array(to_numpy(sampler_keys))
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
    return (np.array(positions) >= size if max(positions) >= size else None for positions in twin)


class RowOrder:
    """Follows samples through a user's `collate_fn` by their values."""

    def __init__(self) -> None:
        self._proofs = 0
        self._reorders = False

    def find(self, samples: Sequence[Any], batch: Any) -> np.ndarray | None:
        """Each row's position in `samples` (-1 if ambiguous); None if rows were lost or added."""
        n = len(samples)
        same = np.arange(n)
        arrays = [v for _, v in leaves(batch) if np.ndim(v) > 0] if n else []
        arrays = [array for array in arrays if len(array) == n]
        if not arrays or any(sample is None for sample in samples):
            return None
        if self._proofs >= _PROOFS_FOR_TRUST and not self._reorders:
            return same
        pairs = _carried_over(samples, [np.asarray(to_numpy(array)) for array in arrays])
        if not pairs:
            return None if self._reorders else same
        before = list(zip(*(pair[0] for pair in pairs), strict=True))
        after = list(zip(*(pair[1] for pair in pairs), strict=True))
        if before == after and not self._reorders:
            self._proofs += len(set(before)) > 1
            return same
        self._reorders = True
        position = {key: i if before.count(key) == 1 else -1 for i, key in enumerate(before)}
        return np.array([position.get(key, -1) for key in after])


def _carried_over(
    samples: Sequence[Any], arrays: list[np.ndarray]
) -> list[tuple[list[bytes], list[bytes]]]:
    """For each field that reached the batch with its values, a key per sample and per row."""
    pairs = []
    for column in zip(*(leaves(sample, whole_lists=True) for sample in samples), strict=False):
        values = [np.asarray(to_numpy(value)).reshape(-1) for _, value in column]
        shortest = min(value.size for value in values)
        if not shortest or any(value.dtype.kind not in "biuf" for value in values):
            continue
        picks = np.linspace(0, shortest - 1, min(shortest, _VALUES_COMPARED)).astype(int)
        before = _keys(np.stack([value[picks] for value in values]))
        for array in arrays:
            if array.dtype.kind in "biuf" and array[0].size >= shortest:
                after = _keys(array.reshape(len(array), -1)[:, picks])
                if sorted(before) == sorted(after):
                    pairs.append((before, after))
                    break
    return pairs


def _keys(rows: np.ndarray) -> list[bytes]:
    with np.errstate(over="ignore"):
        return [row.tobytes() for row in rows.astype("float32")]
