"""Whether a batch shows the model anything that it has not already taken."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hapi_probe.datacheck.model_trial import Batch


class SeenBatches:
    """Knows each form of batch that the model took, and the range of each of its fields."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[Any, ...], np.ndarray] = {}

    def is_new(self, batch: Batch) -> bool:
        """Other shapes or dtypes, or values beyond those so far. The batch then counts as taken."""
        arrays = [value for value in batch.values if isinstance(value, np.ndarray) and value.size]
        if len(arrays) < len(batch.values) or any(a.dtype.kind not in "biuf" for a in arrays):
            return True
        form = tuple((array.dtype, array.shape) for array in arrays)
        reach = np.array([(-_rank(a.min()), _rank(a.max())) for a in arrays], np.float64)
        known = self._ranges.get(form)
        if not np.isfinite(reach).all():
            return True
        self._ranges[form] = reach if known is None else np.maximum(known, reach)
        return known is None or bool((reach > known).any())


def _rank(extreme: np.generic) -> float:
    """Integers may be labels or ids, so they count exactly; floats by their sign and magnitude."""
    value = float(extreme.item())
    if extreme.dtype.kind != "f" or not math.isfinite(value):
        return value
    return math.copysign(math.ceil(math.log2(1 + abs(value))), value)
