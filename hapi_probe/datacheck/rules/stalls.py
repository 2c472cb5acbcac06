"""A reader that gives nothing for too long."""

from __future__ import annotations

from typing import NamedTuple

from hapi_probe import text
from hapi_probe.bridge.loader.watchdog import Whereabouts
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.problem import Problem
from hapi_probe.privacy import relative

_FRAMES_SHOWN = 8


class Stall(NamedTuple):
    """A wait for a batch, or in the trial for a sample, that has passed `patience`."""

    explainer: ReadErrorExplainer
    seconds: float
    reader: Whereabouts
    in_trial: bool = False


def loader_blocks(stall: Stall) -> list[Problem]:
    index, worker, stack = stall.reader
    who = "The reader" if worker is None else f"Worker {worker}"
    who = "The data check's reader" if stall.in_trial else who
    lines = [f"{who} is at:", *_calls(stall.reader)] if stack else []
    lines += [] if stack or worker is None else [f"It is worker {worker}'s turn."]
    lines += [
        "The wait goes on; Ctrl-C ends it.",
        "Fix: look there for a loop that does not end, a lock, or a read with no timeout. If the "
        "data is only slow, raise `patience`.",
    ]
    waited = f"the loop has been waiting for {text.duration(stall.seconds)}."
    if index is None:
        return [Problem(f"gives no batch: {waited}", lines)]
    return [stall.explainer.about(index, f"blocks the loader: {waited}", lines=lines)]


def _calls(reader: Whereabouts) -> list[str]:
    """The stack from where it enters the user's reader."""
    stack = reader.stack
    ours = [n for n, frame in enumerate(stack) if text.is_our_file(frame.filename)]
    inner = stack[ours[-1] + 1 :] if ours else stack
    shown = (inner or stack)[-_FRAMES_SHOWN:]
    lines = (f"  {relative(f.filename)}, line {f.lineno}, in {f.name}: {f.line}" for f in shown)
    return [line.rstrip(": ") for line in lines]
