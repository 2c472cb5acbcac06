"""Which versions of Paddle are tested, and what happens where a private part of it is gone."""

from __future__ import annotations

import functools
from typing import Any

import paddle

from hapi_probe.errors import ProbeWarning, UnsupportedError, warn

OLDEST, NEWEST = (2, 6), (3, 3)
# What a loader gives in static mode.
StaticTensor: Any = getattr(paddle.base.core, "DenseTensor", None) or paddle.base.core.LoDTensor


@functools.cache
def warn_if_untested(version: str) -> None:
    """Warns once for each version."""
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if not OLDEST <= release <= NEWEST:
        message = (
            f"hapi-probe is tested with Paddle {_TESTED}, and this is {version}. If a feature "
            "fails here, run.notes will say so; a newer hapi-probe may support this version."
        )
        warn(ProbeWarning(message))


def gone(part: str) -> UnsupportedError:
    """The error for a private part of Paddle without which a Probe cannot work."""
    return UnsupportedError(
        f"Paddle {paddle.__version__} no longer has {part}, which a Probe needs. Upgrade "
        f"hapi-probe, or use Paddle {_TESTED}."
    )


_TESTED = " to ".join(".".join(map(str, release)) for release in (OLDEST, NEWEST))
