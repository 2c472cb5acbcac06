"""Find the batch that some tensors came from, among those that were handed over lately."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from hapi_probe.bridge import tensors
from hapi_probe.bridge.loader.rows import same_rows
from hapi_probe.step import LoadedBatch

_REMEMBERED, _COMPARED = 64, 8


def let_go(batch: LoadedBatch) -> None:
    """From now on the batch's tensors are known only for as long as the user holds them."""
    if batch.value is not None:
        arrays = filter(tensors.is_tensor, tensors.arrays_in(batch.value))
        batch.value, batch.remains = None, [weakref.ref(array) for array in arrays]


def arrays_of(batch: LoadedBatch) -> list[Any]:
    if batch.value is not None:
        return tensors.arrays_in(batch.value)
    return [array for reference in batch.remains if (array := reference()) is not None]


class RecentBatches(collections.deque[LoadedBatch]):
    """The batches that were handed over lately, the latest last."""

    def __init__(self) -> None:
        super().__init__(maxlen=_REMEMBERED)

    def by_identity(self, given: Sequence[Any]) -> LoadedBatch | None:
        """The latest batch that holds one of these very tensors as a field with its rows."""
        for batch in reversed(self):
            ids = {id(array) for array in arrays_of(batch)}
            if any(id(one) in ids and tensors.first_length(one) == batch.size for one in given):
                return batch
        return None

    def by_value(self, given: Sequence[Any], likely: LoadedBatch | None) -> LoadedBatch | None:
        """The one batch whose rows these were made from. If several fit, only `likely` can be."""
        made = [tensors.as_array(tensor) for tensor in given]
        if likely is not None and made_from(made, arrays_of(likely), likely.size):
            return likely
        alive = [(batch, arrays) for batch in self if (arrays := arrays_of(batch))][-_COMPARED:]
        fitting = [
            (b, arrays) for b, arrays in alive if b.size > 1 and made_from(made, arrays, b.size)
        ]
        if len(fitting) > 1:
            fitting = [
                (batch, arrays)
                for batch, arrays in fitting
                if any(np.array_equal(one, tensors.as_array(a)) for one in made for a in arrays)
            ]
        return fitting[0][0] if len(fitting) == 1 else None


def made_from(made: Sequence[np.ndarray], sources: Sequence[Any], rows: int) -> bool:
    """Whether one of `made` has the rows of one of `sources`, on its first axis or time-major."""
    turned = [one.swapaxes(0, 1) for one in made if len(one) != rows and one.shape[1:2] == (rows,)]
    return any(
        same_rows(one, source)
        for source in map(tensors.as_array, sources)
        for one in (*made, *turned)
        if len(one) == rows
    )
