"""The dashboard of a run that is being written."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from hapi_probe.dashboard.board import Dashboard, rebuild
from hapi_probe.record import Event
from hapi_probe.store import layout
from hapi_probe.store.folder import LocalFolder
from hapi_probe.store.marker import read_marker
from hapi_probe.store.run import Run

_OTHER_RANKS_SECONDS = 5.0


class LiveDashboard:
    """Rank 0 draws its own batches as they come, and every rank's when a call ends."""

    def __init__(self, folder: LocalFolder, root: dict[str, Any]) -> None:
        self._folder, self._run_id = folder, root["id"]
        self._logs = folder.path / layout.DASHBOARD
        segment = root["segments"][-1]
        self._ranks = segment["ranks"]
        marker = read_marker(folder, self._run_id, 0)
        reached = marker.next_step if marker else {}
        first = segment["first_step"]
        if any(first.values()) and all(step <= first[mode] for mode, step in reached.items()):
            # A resumed run: a kill may have left the logs short, or torn.
            rebuild(self._run(), self._logs)
        self._dashboard = Dashboard(self._logs)

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            self._dashboard.add(event)

    def flush(self) -> None:
        self._dashboard.flush()

    def close(self, merge: bool) -> None:
        self.flush()
        if merge and self._ranks > 1:
            run, deadline = self._run(), time.monotonic() + _OTHER_RANKS_SECONDS
            while run.status == "running" and time.monotonic() < deadline:
                time.sleep(0.05)
            rebuild(run, self._logs)

    def _run(self) -> Run:
        return Run(self._folder, run_id=self._run_id)
