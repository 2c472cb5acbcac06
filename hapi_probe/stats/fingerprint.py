"""Two numbers that tell whether two tensors are the same, or how far apart they are."""

from __future__ import annotations

from typing import Any

import numpy as np

# A prime, so that the pattern does not line up with a tensor's axes.
PERIOD = 4099
_PERIODS_AT_ONCE = 16


def pattern(positions: Any) -> Any:
    """Weights from -1 to 1 with no trend, for positions 1 to PERIOD (float64, NumPy or Paddle)."""
    return positions * positions * 7919 % 65521 / 32760 - 1


def period_weights(numbers: Any) -> Any:
    """A different weight for each period of a tensor, from 1 on; none of them is near zero."""
    return numbers * 40503 % 65521 / 65521 + 0.5


_PATTERN = pattern(np.arange(1.0, PERIOD + 1)).astype(np.float32)
_FIRST_PERIODS = period_weights(np.arange(1.0, _PERIODS_AT_ONCE + 1))
_FIRST_WEIGHTS = np.outer(_FIRST_PERIODS, _PATTERN).reshape(-1).astype(np.float32)


def fingerprint(array: np.ndarray) -> tuple[float, float]:
    """A projection, which changes when any value or their order does, and the Euclidean norm.

    Tensors that differ by `d` have projections that differ by about the norm of `d`.
    """
    values = array.reshape(-1)
    if values.dtype != np.float32:
        values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
    if values.size <= _FIRST_WEIGHTS.size:
        projection = np.einsum("i,i->", values, _FIRST_WEIGHTS[: values.size])
        return float(projection), float(np.einsum("i,i->", values, values)) ** 0.5
    rest = values[values.size - values.size % PERIOD :]
    periods = values[: values.size - rest.size].reshape(-1, PERIOD)
    sums = np.append(np.einsum("ij,j->i", periods, _PATTERN), (rest * _PATTERN[: rest.size]).sum())
    squares = np.einsum("ij,ij->i", periods, periods).sum(dtype=np.float64) + (rest * rest).sum()
    projection = (sums * period_weights(np.arange(1.0, len(sums) + 1))).sum()
    return float(projection), float(squares) ** 0.5
