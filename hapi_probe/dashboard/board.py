"""Turn a run's events into VisualDL records."""

from __future__ import annotations

import time
from pathlib import Path

from visualdl.component import base_component

from hapi_probe.analysis.summary import bin_edges
from hapi_probe.dashboard.log import LogFile
from hapi_probe.record import MODES, Event, Finding, StepRecord
from hapi_probe.store.events import stored_events
from hapi_probe.store.run import Run
from hapi_probe.text import printable


class Dashboard:
    """A folder with a VisualDL run for each mode. Nothing is written until `flush`."""

    def __init__(self, folder: Path) -> None:
        self._logs = {mode: LogFile(folder / mode) for mode in MODES}

    def add(self, event: Event) -> None:
        now = round(time.time() * 1000)
        if isinstance(event, StepRecord):
            log = self._logs[event.mode]
            for name, value in event.metrics.items():
                log.add(base_component.scalar(_tag("metrics", name), value, event.step, now))
            for entry in event.entries:
                if entry.digest is not None and entry.digest.histogram.any():
                    summary, counts, _ = entry.digest
                    edges = bin_edges(summary.min, summary.max).tolist()
                    tag = _tag(entry.kind, entry.name)
                    log.add(base_component.histogram(tag, counts.tolist(), edges, event.step, now))
        elif isinstance(event, Finding):
            note = base_component.text(_tag("findings", event.code), event.message, event.step, now)
            self._logs[event.mode].add(note)

    def flush(self) -> None:
        for log in self._logs.values():
            log.flush()


def rebuild(run: Run, folder: Path) -> None:
    """Write the run's logs anew, from its store."""
    folder.mkdir(parents=True, exist_ok=True)
    for mode in MODES:
        LogFile(folder / mode).path.unlink(missing_ok=True)
    dashboard = Dashboard(folder)
    for number, event in enumerate(stored_events(run)):
        dashboard.add(event)
        if number % 100 == 0:
            dashboard.flush()
    dashboard.flush()


def _tag(group: str, name: str) -> str:
    return f"{group}/{printable(name).replace('%', '％')}"
