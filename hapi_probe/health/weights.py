"""Trainable weights that never move."""

from __future__ import annotations

from dataclasses import dataclass

from hapi_probe.health.base import SeriesSummary, StepSummaries, Symptom, and_others, named
from hapi_probe.record import Summary

# The steps to wait while other weights move or the learning rate is zero, and else: gradients may
# be accumulated over many steps.
PATIENCE = 10
LONG_PATIENCE = 100
_REAL_GRADIENT = 1e-5


@dataclass(slots=True)
class _Start:
    """A weight as it was first seen."""

    summary: Summary
    step: int


class StuckWeights:
    """Trainable weights whose summary never changes."""

    def __init__(self) -> None:
        self._starts: dict[str, _Start | None] = {}  # None once it has moved
        self._all_weights: bytes | None = None
        self._first_move: int | None = None  # the last step before any weight had moved
        self._previous = 0
        self._rate_was_zero = True

    def __call__(self, summaries: StepSummaries) -> Symptom | None:
        if not summaries.of["weights"]:
            return None
        moved = self._all_weights not in (None, summaries.all_weights)
        still: list[tuple[SeriesSummary, int]] = []
        moving = set()
        for seen in summaries.of["weights"]:
            name = seen.entry.name
            # A weight in half precision rounds away the small steps of its float32 master copy.
            if not seen.entry.trainable or seen.entry.dtype in ("float16", "bfloat16"):
                self._starts.pop(name, None)
                continue
            start = self._starts.setdefault(name, _Start(seen.summary, summaries.step))
            if start is not None and start.summary == seen.summary:
                still.append((seen, start.step))
            else:
                self._starts[name], moved = None, True
                moving.add(_owner(name))
        self._rate_was_zero &= bool(summaries.rates) and not any(summaries.rates)
        # BatchNorm's statistics change at a learning rate of zero too, and between updates.
        if self._first_move is None and moved and (moving or not _has_statistics(summaries)):
            self._first_move = self._previous
        self._all_weights, self._previous = summaries.all_weights, summaries.step
        pushed = {
            seen.entry.name
            for seen in summaries.of["weight_gradients"]
            if seen.summary.abs_mean > _REAL_GRADIENT
        }
        # A lone bias may rightly have no gradient, as before BatchNorm.
        found = [
            (entry, since)
            for (entry, _), since in still
            if len(entry.shape) > 1 or _owner(entry.name) not in moving or entry.name in pushed
            if self._waited(summaries.step, since)
        ]
        if not found:
            return None
        entry, since = found[0]
        rate = " The learning rate is 0." if self._rate_was_zero else ""
        evidence = (
            f"{named(entry)} is trainable, and never moved from step {since} to step "
            f"{summaries.step}.{and_others(len(found) - 1, 'other parameter')}{rate}"
        )
        return Symptom(entry.name, since, evidence)

    def _waited(self, step: int, since: int) -> bool:
        if self._rate_was_zero:
            return step - since >= PATIENCE
        if self._first_move is None:
            return step - since >= LONG_PATIENCE
        return step - max(since, self._first_move) >= PATIENCE


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _has_statistics(summaries: StepSummaries) -> bool:
    return any(seen.entry.name.endswith("_variance") for seen in summaries.of["weights"])
