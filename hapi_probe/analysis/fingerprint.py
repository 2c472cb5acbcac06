"""Two numbers that tell whether two tensors are the same, or how far apart they are."""

from __future__ import annotations

from typing import Any

import numpy as np

# A prime, so that the pattern does not line up with a tensor's axes.
PERIOD = 4099


def pattern(places: Any) -> Any:
    """Weights from -1 to 1 with no trend, for the places 1 to PERIOD as float64 of any library."""
    return places * places * 7919 % 65521 / 32760 - 1


def block_weights(places: Any) -> Any:
    """A different weight for each period of a long tensor, none of them near zero."""
    return places * 40503 % 65521 / 65521 + 0.5


_PATTERN = pattern(np.arange(1.0, PERIOD + 1)).astype(np.float32)


def fingerprint(array: np.ndarray) -> tuple[float, float]:
    """A projection, which changes when any value or their order does, and the Euclidean norm.

    Tensors that differ by `d` have projections that differ by about the norm of `d`.
    """
    values = array.reshape(-1)
    if values.dtype != np.float32:
        values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
    whole = values.size - values.size % PERIOD
    rest = values[whole:]
    projection = float(np.einsum("i,i->", rest, _PATTERN[: rest.size]))
    squares = float(np.einsum("i,i->", rest, rest))
    if whole:
        blocks = values[:whole].reshape(-1, PERIOD)
        by_block = np.einsum("ij,j->i", blocks, _PATTERN).astype(np.float64)
        weights = block_weights(np.arange(1.0, len(blocks) + 1))
        projection += float(np.einsum("i,i->", by_block, weights))
        squares += float(np.einsum("ij,ij->i", blocks, blocks).sum(dtype=np.float64))
    return projection, squares**0.5
