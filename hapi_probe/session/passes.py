"""A pass over the data, and the metrics that its loop has yet to accumulate."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.options import Schedule
from hapi_probe.record import MODES, Note, PassEnd
from hapi_probe.session.dataset_numbers import Identity
from hapi_probe.text import listing

_NOT_ACCUMULATED = (
    "Some epochs have no value of {}, which is no mean of its batches. To have one, call the "
    "metric's reset() before each pass, and its accumulate() after it."
)


@dataclass
class Pass:
    """An epoch of one mode."""

    mode: str
    schedule: Schedule
    loader: Iterable[Any] | None
    epoch: int | None = None  # given with its first step
    steps: int = 0
    batches: int | None = None  # once its loader has ended
    recorded: bool = False  # one of its steps has been
    is_told: bool = False  # the listeners have heard of its end
    waited: float = 0.0
    seconds: float = 0.0
    metrics: dict[str, float | None] = field(default_factory=dict)  # by their own `accumulate`
    data: Identity | None = None  # of its first step
    dataset: int = -1

    def end(self, seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)) -> PassEnd:
        known = {name: value for name, value in self.metrics.items() if value is not None}
        return PassEnd(self.mode, self.epoch or 0, seconds, known, self.dataset)


class Unaccumulated:
    """Holds the latest passes that ended without a metric's value, which may still come."""

    def __init__(self) -> None:
        self._passes: collections.deque[Pass] = collections.deque(maxlen=2 * len(MODES))

    def add(self, ended: Pass) -> None:
        if None in ended.metrics.values():
            self._passes.append(ended)

    def notes(self, not_averaged: Iterable[str]) -> list[Note]:
        """Return a note on those of these metrics whose value never came."""
        late = {n for one in self._passes for n, value in one.metrics.items() if value is None}
        names = sorted(late.intersection(not_averaged))
        return [Note(_NOT_ACCUMULATED.format(listing(names)))] if names else []
