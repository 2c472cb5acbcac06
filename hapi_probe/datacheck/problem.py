"""One thing that is wrong with the data, and the error or warning that tells of it."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Iterable
from typing import Any

from hapi_probe import text
from hapi_probe.bridge.nested import Path
from hapi_probe.errors import DataError, DataWarning, format_error
from hapi_probe.privacy import masked

_INDICES_KEPT = 1000
_CAUSES_KEPT = 20


@dataclasses.dataclass
class Problem:
    """One fault of the data. Its message is the sample's or split's name, `what`, and `lines`."""

    what: str
    lines: list[str] = dataclasses.field(default_factory=list)
    index: int | None = None
    path: Path | None = None
    file: str | None = None
    code: str | None = None  # makes it a warning
    fatal: bool = False  # from a rule: it gets no code
    cause: str = ""  # the same for samples that are wrong in the same way
    error: BaseException | None = None

    @property
    def field(self) -> int | str | None:
        if self.path is None:
            return None
        keys = [key for key in self.path if isinstance(key, str)]
        return keys[-1] if keys else (self.path or (0,))[0]

    def message(self, split: str) -> str:
        subject = f"{split} data" if self.index is None else f"{split} sample {self.index}"
        if self.file is not None:
            subject += f" ({self.file})"
        if self.path is not None:
            subject += f", {field_name(self.path)}"
        return masked("\n  ".join(map(text.printable, [f"{subject} {self.what}", *self.lines])))


@dataclasses.dataclass
class _Group:
    """The problems that have one cause."""

    first: Problem
    count: int = 0
    indices: set[int] = dataclasses.field(default_factory=set)

    def message(self, split: str, tried: int) -> str:
        message = self.first.message(split)
        if self.count < 2 or not self.indices:
            return message
        if self.count == tried:
            return f"{message}\n  All {tried:,} samples that were tried have this fault."
        shown = ", ".join(map(str, sorted(self.indices)[:100]))
        rest = self.count - min(len(self.indices), 100)
        more = f" and {rest:,} more" if rest else ""
        among = (
            f"of the {tried:,} samples that were looked at"
            if tried > self.count
            else "samples so far"
        )
        return f"{message}\n  Found in {self.count:,} {among}: {shown}{more}."


class Problems:
    """The problems of one split, grouped by cause, in bounded memory."""

    def __init__(self, problems: Iterable[Problem] = (), looked_at: int = 0) -> None:
        self._groups: dict[tuple[str | None, str], _Group] = {}
        self.bad, self.looked_at = 0, looked_at  # both count samples
        self.extend(problems)

    def extend(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            key = (problem.code, problem.cause)
            if key not in self._groups and len(self._groups) >= _CAUSES_KEPT:
                key = (problem.code, "others")
            group = self._groups.setdefault(key, _Group(problem))
            if problem.index in group.indices:
                continue
            group.count += 1
            self.bad += problem.code is None
            if problem.index is not None and len(group.indices) < _INDICES_KEPT:
                group.indices.add(problem.index)
            if _rank(problem) < _rank(group.first):
                group.first = problem

    def first_error(self) -> Problem | None:
        errors = (group.first for (code, _), group in self._groups.items() if code is None)
        return min(errors, key=_rank, default=None)

    def error(self, split: str, rank: int | None, footer: str = "") -> DataError | None:
        groups = [group for (code, _), group in self._groups.items() if code is None]
        if not groups:
            return None
        groups.sort(key=lambda group: _rank(group.first))
        first = groups[0].first
        message = "\n".join(
            [*(group.message(split, self.looked_at) for group in groups), footer]
        ).rstrip()
        error = DataError(message, index=first.index, field=first.field, split=split, rank=rank)
        error.__cause__ = first.error
        if sys.version_info < (3, 11) and first.error is not None:  # it prints no notes
            notes = getattr(first.error, "__notes__", None)
            if notes and first.error.__cause__ is None:
                first.error.__cause__ = Exception("\n".join(notes))
        return error

    def warnings(self, split: str) -> list[tuple[DataWarning, list[int]]]:
        """Each with the indices of its samples."""
        return [
            (DataWarning(group.message(split, self.looked_at), code=code), sorted(group.indices))
            for (code, _), group in self._groups.items()
            if code
        ]


def _rank(problem: Problem) -> float:
    return float("inf") if problem.index is None else problem.index


def field_name(path: Path) -> str:
    head, *rest = path or (0,)
    return f"field {head!r}" + "".join(f"[{key!r}]" for key in rest)


def cause_of(error: BaseException) -> str:
    """The same for errors that differ only in their numbers, names and paths."""
    return re.sub(r"'[^']*'|\"[^\"]*\"|\S*[/\\]\S*|-?\d+", "_", format_error(error))


def index_of(key: Any) -> int | None:
    """A sampler's key as an index, if it is one."""
    try:
        return int(key.__index__())
    except (AttributeError, TypeError, ValueError):
        return None
