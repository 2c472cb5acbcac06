"""Whether a run is learning, as far as its training loss alone can tell."""

from __future__ import annotations

import collections
import statistics

_FIRST_STEPS, _RECENT_STEPS = 3, 20
_LEARNT_SHARE, _LOW_LOSS = 0.5, 0.5


class Progress:
    """Keeps a run's first losses and its latest."""

    def __init__(self) -> None:
        self._first: list[float] = []
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)

    def add(self, loss: float | None) -> None:
        if loss is not None:
            self._recent.append(loss)
            if len(self._first) < _FIRST_STEPS:
                self._first.append(loss)

    @property
    def has_learnt(self) -> bool:
        """Whether the loss has halved, or is low by itself, as that of a resumed run is."""
        if not self._recent:
            return False
        return statistics.median(self._recent) < max(_LEARNT_SHARE * min(self._first), _LOW_LOSS)
