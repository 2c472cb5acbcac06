"""Assertions about runs, for pytest or any other test runner. They need no Paddle."""

from __future__ import annotations

from hapi_probe.diff.runs import RunLike, diff_runs

__all__ = ["assert_same_run"]


def assert_same_run(
    a: RunLike, b: RunLike, *, rtol: float = 0.0, atol: float = 0.0, mode: str | None = None
) -> None:
    """Fail with the report of `hapi-probe diff` unless the runs are equal.

    Each is a `Run`, a folder or a URL. Values agree if `|a - b| <= atol + rtol * max(|a|, |b|)`.
    """
    __tracebackhide__ = True
    diff = diff_runs(a, b, rtol=rtol, atol=atol, mode=mode)
    if not diff.equal:
        raise AssertionError(str(diff))
