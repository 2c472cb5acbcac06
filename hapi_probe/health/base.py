"""What a health rule is given, and what it answers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from hapi_probe.record import FINGERPRINTS, KINDS, Entry, StepRecord, Summary, is_learning_rate
from hapi_probe.text import counted, printable


class SeriesSummary(NamedTuple):
    """A series of floats at one step."""

    entry: Entry
    summary: Summary


class Symptom(NamedTuple):
    """What a rule found."""

    layer: str
    step: int  # the first at which it showed
    evidence: str  # a sentence
    explains: tuple[str, ...] = ()  # codes that would only repeat this fault
    may_be_harmless: bool = False  # it is a finding only if the run then does not learn


class StepSummaries:
    """A recorded training step, sorted by kind."""

    def __init__(self, record: StepRecord) -> None:
        self.step, self.batch_size = record.step, record.batch_size
        self.loss = record.metrics.get("loss")
        self.rates = [v for name, v in record.metrics.items() if is_learning_rate(name)]
        self.of: dict[str, list[SeriesSummary]] = {kind: [] for kind in KINDS}
        self.all_weights: bytes | None = None
        self.is_finite = math.isfinite(self.loss or 0)
        for entry in record.entries:
            if entry.kind == FINGERPRINTS and entry.name == "weights" and entry.kept is not None:
                self.all_weights = entry.kept.tobytes()
            elif entry.digest is not None and "float" in entry.dtype:
                summary = entry.digest.summary
                if summary.nonfinite < summary.count:
                    self.of[entry.kind].append(SeriesSummary(entry, summary))
                elif summary.count and entry.kind in ("outputs", "weights"):
                    self.is_finite = False


@dataclass(slots=True)
class Streak:
    """The recorded steps in a row at which something held."""

    since: int = 0
    count: int = 0

    def note(self, holds: bool, step: int) -> int:
        self.since = self.since if self.count else step
        self.count = self.count + 1 if holds else 0
        return self.count


def named(entry: Entry) -> str:
    kind = f" ({printable(entry.layer_class)})" if entry.layer_class else ""
    return f"'{printable(entry.name)}'{kind}"


def and_others(count: int, noun: str = "other layer") -> str:
    return f" The same goes for {counted(count, noun)}." if count > 0 else ""
