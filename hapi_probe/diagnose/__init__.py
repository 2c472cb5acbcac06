"""Trace a non-finite value to its source and replay it, and profile a range of steps."""

from __future__ import annotations

from hapi_probe.capture.step import Observer, Reporter, Subject
from hapi_probe.clock import Clock
from hapi_probe.diagnose.inquest import CODE
from hapi_probe.diagnose.profile import ProfileObserver
from hapi_probe.diagnose.replaying import Replay, replay
from hapi_probe.diagnose.sentry import Sentry
from hapi_probe.options import Options

__all__ = ["CODES", "Replay", "observers_for", "replay"]

CODES: tuple[str, ...] = (CODE,)


def observers_for(
    subject: Subject, options: Options, reporter: Reporter, clock: Clock
) -> list[Observer]:
    """The observers of one call. Raises `UnsupportedError` for an option that cannot work."""
    observers: list[Observer] = []
    if options.profile is not None:
        observers.append(ProfileObserver(options.profile, subject, reporter))
    # Last, since it wraps methods, which an error above would leave behind.
    if options.health == "stop" or (options.health and CODE not in options.ignore):
        observers.append(Sentry(subject, options.health == "stop", reporter, clock))
    return observers
