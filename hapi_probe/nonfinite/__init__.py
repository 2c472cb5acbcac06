"""Trace a non-finite value to its source and replay it, and profile a range of steps."""

from __future__ import annotations

from hapi_probe.nonfinite.detector import NonFiniteDetector
from hapi_probe.nonfinite.investigate import CODE
from hapi_probe.options import Options
from hapi_probe.session.clock import Clock
from hapi_probe.session.profiling import ProfileObserver
from hapi_probe.step import Observer, Reporter, TrainingSetup

__all__ = ["CODES", "observers_for"]

CODES: tuple[str, ...] = (CODE,)


def observers_for(
    setup: TrainingSetup, options: Options, reporter: Reporter, clock: Clock
) -> list[Observer]:
    """The observers of one call. Raises `UnsupportedError` for an option that cannot work."""
    observers: list[Observer] = []
    if options.profile is not None:
        observers.append(ProfileObserver(options.profile, setup, reporter))
    # Last, since it wraps methods, which an error above would leave behind.
    if options.health == "stop" or (options.health and CODE not in options.ignore):
        observers.append(NonFiniteDetector(setup, options.health == "stop", reporter, clock))
    return observers
