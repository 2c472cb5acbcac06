"""Sizes, durations and users' names as they appear in messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def printable(text: object) -> str:
    """The text with control characters escaped, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listing(names: Iterable[object], most: int = 6) -> str:
    """The first names, and how many more there are."""
    shown = [printable(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def closest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices most like `name`, or the first ones if none is."""
    choices = list(choices)
    if near := difflib.get_close_matches(name, choices, n=5, cutoff=0.5):
        return f"Closest: {listing(near)}."
    return f"Choose from: {listing(choices, 20)}." if choices else "There is none to choose from."


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(n_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= scale:
            return f"{n_bytes / scale:.1f} {unit}"
    return f"{n_bytes:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale, start in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1)):
        if seconds >= start:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds * 1e3:.{0 if seconds >= 0.01 else 2}f} ms"
