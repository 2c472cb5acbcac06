"""Every exception and warning."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hapi_probe.record import Finding


class ProbeError(Exception):
    """The base of every exception of this package."""


class OptionError(ProbeError, ValueError):
    """An argument has a value that cannot work, or a call is made in the wrong place."""


class UnknownNameError(ProbeError, KeyError, ValueError):
    """A layer, variable, series or step that was asked for does not exist."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would print the message's repr


class UnsupportedError(ProbeError):
    """This way of running a model cannot be probed, or not on this version of Paddle."""


class MissingDependencyError(ProbeError, ImportError):
    """A package that this feature needs is not installed."""


class StoreError(ProbeError):
    """A run cannot be written or read."""


class RunExistsError(StoreError, FileExistsError):
    """The run's folder is taken: by an earlier run, a live one, or something else."""


class RunNotFoundError(StoreError, FileNotFoundError):
    """There is no run at this path."""


class ShapeError(ProbeError, ValueError):
    """Rows of different shapes cannot be read as one array."""


class RecordingError(ProbeError):
    """Recording failed under `strict=True`."""


class DataError(ProbeError):
    """Training cannot work on this data.

    `index` is the sample's index in its dataset, `field` its position or key in the sample, and
    `split` one of "train", "eval" and "predict"; each is None where it is not known.
    """

    def __init__(
        self,
        message: str,
        *,
        index: int | None = None,
        field: int | str | None = None,
        split: str | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(message)
        self.index = index
        self.field = field
        self.split = split
        self.rank = rank

    def __str__(self) -> str:
        return _on_rank(self.rank, super().__str__())


class HealthError(ProbeError):
    """`health="stop"` met a non-finite loss or gradient; `finding` says where it came from."""

    def __init__(
        self, message: str, *, finding: Finding | None = None, rank: int | None = None
    ) -> None:
        super().__init__(message)
        self.finding = finding
        self.rank = rank

    def __str__(self) -> str:
        return _on_rank(self.rank, super().__str__())


class ProbeWarning(UserWarning):
    """The base of every warning of this package."""


class RecordingWarning(ProbeWarning):
    """Something that was asked for is not in the run."""


class _CodedWarning(ProbeWarning):
    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code

    def __str__(self) -> str:
        # The code leads, so that `warnings.filterwarnings` can match on it.
        return f"[{self.code}] {super().__str__()}" if self.code else super().__str__()


class DataWarning(_CodedWarning):
    """Training would run on this data, and learn the wrong thing."""


class HealthWarning(_CodedWarning):
    """A health check found something; the same text is in `run.findings`."""


def _on_rank(rank: int | None, message: str) -> str:
    return message if rank is None else f"rank {rank}: {message}"
