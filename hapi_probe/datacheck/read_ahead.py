"""What is kept of a batch that was read ahead, until the first step shows what the model takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hapi_probe.bridge import nested, tensors
from hapi_probe.bridge.nested import Path
from hapi_probe.datacheck.batch import Batch, TrialRead
from hapi_probe.datacheck.fields import Kind, row_kind


class ReadAhead(NamedTuple):
    """A few numbers for each row of a batch."""

    keys: list[Any]  # None where a row's is not known
    kinds: dict[Path, Kind]  # of each field's rows
    odd_rows: dict[Path, int]  # a row whose dtype is not that of the others
    # Of each row of integers, its two lowest and two highest values. One may be `ignore_index`.
    extremes: dict[Path, np.ndarray]

    @classmethod
    def of(cls, batch: Batch, read: TrialRead) -> ReadAhead:
        arrays = {batch.paths[place]: value for place, value in batch.arrays("biuf")}
        return cls(
            [batch.key(row) for row in range(batch.rows)],
            {path: row_kind(value) for path, value in arrays.items()},
            {path: row for row, path, _, _ in read.odd_kinds()},
            {
                path: _extremes(value.reshape(len(value), -1))
                for path, value in arrays.items()
                if value.dtype.kind in "iu" and value.size and batch.has_rows(value)
            },
        )


def id_extremes(batch: Any) -> dict[Path, np.ndarray]:
    """Return the two lowest and two highest values of each host field that can be an index."""
    return {
        path: _extremes(tensors.peek(value).reshape(1, -1))
        for path, value in nested.fields(batch)
        if tensors.is_tensor(value) and tensors.on_host(value) and tensors.count_of(value)
        if tensors.dtype_name(value) in ("int32", "int64")
    }


def _extremes(rows: np.ndarray) -> np.ndarray:
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    above = np.where(rows == low, high, rows).min(1, keepdims=True)
    below = np.where(rows == high, low, rows).max(1, keepdims=True)
    return np.hstack([low, above, below, high]).astype(np.int64)
