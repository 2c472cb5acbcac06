"""Where a step's wall time went."""

from __future__ import annotations

import time


class Clock:
    """Callers add to `data` and `probe`; whatever is left of the wall time is computing."""

    def __init__(self) -> None:
        self.data = self.probe = 0.0
        self.lap_start = time.perf_counter()

    def skip(self, seconds: float) -> None:
        """Leave out time that belongs to no step, such as that of the data check."""
        self.lap_start += seconds

    def lap(self) -> tuple[float, float, float]:
        """Seconds of data, computing and the Probe since the last lap."""
        now = time.perf_counter()
        split = self.data, max(now - self.lap_start - self.data - self.probe, 0.0), self.probe
        self.data = self.probe = 0.0
        self.lap_start = now
        return split
