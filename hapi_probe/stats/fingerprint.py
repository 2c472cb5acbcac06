"""Two numbers that tell whether two tensors are the same, or how far apart they are."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

# A prime, so that the pattern does not line up with a tensor's axes.
PERIOD = 4099
_PERIODS_AT_ONCE = 16


def _period_weights(numbers: np.ndarray) -> np.ndarray:
    """A different weight for each period of a tensor, from 1 on; none of them is near zero."""
    return numbers * 40503 % 65521 / 65521 + 0.5


# Weights from -1 to 1 with no trend, for the positions in a period.
PATTERN = (np.arange(1.0, PERIOD + 1) ** 2 * 7919 % 65521 / 32760 - 1).astype(np.float32)
_FIRST_PERIODS = _period_weights(np.arange(1.0, _PERIODS_AT_ONCE + 1))
_FIRST_WEIGHTS = np.outer(_FIRST_PERIODS, PATTERN).reshape(-1).astype(np.float32)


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
    squares = np.einsum("ij,ij->i", periods, periods).sum(dtype=np.float64)
    return _of_periods(np.einsum("ij,j->i", periods, PATTERN), squares, rest)


def _of_periods(sums: np.ndarray, squares: float, rest: np.ndarray) -> tuple[float, float]:
    """From each whole period's projection, the sum of their squares, and the values after them."""
    sums = np.append(sums, (rest * PATTERN[: rest.size]).sum())
    projection = (sums * _period_weights(np.arange(1.0, len(sums) + 1))).sum()
    return float(projection), float(squares + (rest * rest).sum()) ** 0.5


class InParts:
    """A fingerprint of `size` values that come in order, as they are or as whole periods' sums."""

    def __init__(self, size: int, deliver: Callable[[tuple[float, float]], None]) -> None:
        self._missing, self._deliver = size, deliver
        self._sums: list[np.ndarray] = []
        self._squares, self._rest = 0.0, np.empty(0)

    def add_norms(self, norms: np.ndarray) -> None:
        """Those of the periods that `add_periods` is given next."""
        self._squares += float((norms.astype(np.float64) ** 2).sum())

    def add_periods(self, sums: np.ndarray) -> None:
        self._sums.append(sums.astype(np.float64))
        self._count(len(sums) * PERIOD)

    def add_values(self, values: np.ndarray) -> None:
        self._rest = np.append(self._rest, np.abs(values) if values.dtype.kind == "c" else values)
        if len(self._rest) == PERIOD:
            self._sums.append((self._rest * PATTERN).sum(keepdims=True))
            self._squares, self._rest = self._squares + (self._rest**2).sum(), np.empty(0)
        self._count(len(values))

    def _count(self, values: int) -> None:
        self._missing -= values
        if not self._missing:
            self._deliver(_of_periods(np.concatenate([[], *self._sums]), self._squares, self._rest))
