"""The session of an automatic loop, which opens only once there is a step to record.

The functions at the end describe what was found, for the "found ..." line on the console.
"""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from hapi_probe.bridge import layers, ranks
from hapi_probe.bridge.static import ir, purpose
from hapi_probe.common.text import counted, listing, printable, say, sentence
from hapi_probe.errors import (
    OUTSIDE_ERRORS,
    OnFault,
    ProbeError,
    RecordingWarning,
    UnknownNameError,
    best_effort,
    warn,
)
from hapi_probe.loader.source import length_of
from hapi_probe.loops.automatic.networks import BareTensors, Group
from hapi_probe.session.recorder import Recorder
from hapi_probe.session.session import Session
from hapi_probe.step import Capture, StepListener, TrainingSetup

# At most this many steps are kept in memory before the run's folder is taken.
_MOST_EARLY_STEPS = 20


class _Guarded:
    """A block in which the Probe's own exception becomes a note, and does not reach the script."""

    def __init__(self, on_fault: OnFault, doing: str) -> None:
        self._on_fault, self._doing = on_fault, doing

    def __enter__(self) -> None: ...

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if error is None or isinstance(error, ProbeError | Warning):
            return False
        guard = best_effort(self._doing, self._on_fault, expected=OUTSIDE_ERRORS)
        return guard.__exit__(kind, error, traceback)


class LazySession:
    """Creates the session on demand, and again after it has closed for `fit` or another Probe.

    A step is *incidental* if it has no loader and does not look like training. Such steps may
    only be a quick test of the network before the other session, so the first few take no folder.
    """

    listener: StepListener
    before_open: Callable[[], None]
    before_close: Callable[[], None]

    def __init__(self, recorder: Recorder, verbose: bool) -> None:
        self.recorder, self._verbose = recorder, verbose
        self.guarded = functools.cache(functools.partial(_Guarded, recorder.fault))
        self.take_thread()
        self.steps = 0
        self.has_had_successor = False
        self.misspelt: UnknownNameError | None = None  # raised unless a later network has the name
        self.knows_names = False  # some network has had every name in `layers`
        self._is_incidental = True  # all of the session's steps so far were incidental
        self._session: Session | None = None
        self._found: dict[str, bool] = {}  # whether each has been printed
        self._optimizers: list[str] = []  # the latest description of them

    @property
    def session(self) -> Session:
        if self._session is None or self._session.is_closed:
            setup = TrainingSetup(None, static=not paddle.in_dynamic_mode())
            nothing = Capture()
            nothing.layer_classes = {}
            session = Session(self.recorder, setup, nothing, self._verbose, loop=self.listener)
            session.is_abandoned = self._close_for
            session.before_close, session.waits = self.before_close, True
            self._session, self._is_incidental = session, True
        return self._session

    @property
    def is_open(self) -> bool:
        return self._session is not None and self._session.is_open

    def owns(self, session: object) -> bool:
        return session is self._session

    def take_thread(self) -> None:
        """Record the steps of the calling thread from now on."""
        # Not its id, which Python gives to another thread once this one has ended.
        self.thread, self._here = threading.current_thread(), threading.local()
        self._here.is_own = True

    def is_own_thread(self) -> bool:
        return hasattr(self._here, "is_own")

    def takes(self, is_incidental: bool) -> bool:
        """Return True if a step is to be recorded. `is_incidental` is explained in the class."""
        if self.is_open:
            return True
        if is_launched() and not paddle.distributed.is_initialized():
            return False  # the ranks could not agree on a folder yet
        # One rank may make an incidental call alone, and would then wait for the others.
        return not (is_incidental and (self.has_had_successor or self.recorder.rank is not None))

    def follow(self, setup: TrainingSetup, capture: Capture) -> Session:
        """Make the session follow this network or program, open it if needed, and return it."""
        (session := self.session).follow(setup, capture)
        return session if session.is_open else self.opened()

    def opened(self) -> Session:
        """Return the session, after opening it if needed."""
        if not (session := self.session).is_open:
            self.before_open()
            session.open({})
        return session

    def resubscribe(self) -> None:
        if self._session is not None and self._session.is_open:
            self._session.resubscribe()

    def found(self, things: Sequence[str]) -> None:
        """Add descriptions of networks, optimizers or loaders to the next "found ..." line."""
        for thing in things:
            self._found.setdefault(thing, False)

    def found_optimizers(self, group: Group) -> None:
        """Add the optimizers of `group`, in place of any that are still waiting to be printed."""
        if (new := _optimizers(group)) and new != self._optimizers:
            self._found = {k: v for k, v in self._found.items() if v or k not in self._optimizers}
            self._optimizers = new
        self.found(new)

    def before_storing(self, is_incidental: bool) -> None:
        """Count a step that is about to be stored, and decide if the folder may be taken."""
        self.steps += 1
        self._is_incidental &= is_incidental and self.steps < _MOST_EARLY_STEPS
        if self._is_incidental:
            return
        self.session.waits = self.misspelt is not None and self.steps < _MOST_EARLY_STEPS
        if False in self._found.values():
            self._print_found(self.session.put_in_opening)
        if self.steps == _MOST_EARLY_STEPS and self.misspelt is not None:
            warn(RecordingWarning(sentence("So far, {problem}", problem=self.misspelt)))
            if self.recorder.is_waiting:
                self.recorder.take_folder(together=False)

    def _print_found(self, instead: Callable[[str], bool] = lambda line: False) -> None:
        """Print what has been found since the last "found ..." line, unless `instead` takes it."""
        if new := [thing for thing, is_named in self._found.items() if not is_named]:
            again = len(new) < len(self._found)
            self._found = dict.fromkeys(self._found, True)
            things = "; ".join(new)
            if again:
                self.say(sentence("also found {things}", things=things))
            elif not instead(printable(line := sentence("found {things}", things=things))):
                self.say(line)

    def say(self, line: str) -> None:
        """Print `line` if the loop is verbose and this is rank 0."""
        if self._verbose and not ranks.rank_and_count()[0]:
            say(printable(line))

    def close(self, failed: bool) -> None:
        if (session := self._session) is not None and session.is_open:
            try:
                self.before_close()  # the last step may yet prove a name to be wrong
                self._print_found()
            except BaseException:
                failed = True
                raise
            finally:
                session.close(failed or self.misspelt is not None)
        self._session = None

    def close_for_successor(self) -> None:
        """Close the session. Discard it if it has only incidental steps and no folder."""
        self.has_had_successor = True
        if (session := self._session) is not None and session.is_open:
            self.before_close()
            is_incidental = self._is_incidental and self.recorder.is_waiting
            if is_incidental:
                self.steps, self.misspelt, self._found = 0, None, {}
            findings = list(self.recorder.findings)
            session.close(failed=is_incidental, announce=not is_incidental)
            for finding in findings:
                self.recorder.add_finding(finding, None)
        self._session = None

    def _close_for(self, successor: Recorder) -> bool:
        self.close_for_successor()
        return False  # it is closed already


def is_launched() -> bool:
    """Return True if this process is one of several that `paddle.distributed.launch` started."""
    return os.environ.get("PADDLE_TRAINERS_NUM", "1") not in ("", "0", "1")


def networks(group: Group) -> list[str]:
    """Describe each network of `group`, for the "found ..." line."""
    found = []
    for member in group.members:
        if isinstance(member, BareTensors):
            found.append(sentence("a loss of plain tensors, with no layer to record"))
            continue
        weights = sum(math.prod(p.shape) for p in layers.named_parameters(member).values())
        size = counted(len(layers.named_layers(member)) - 1 or 1, "layer")
        found.append(
            sentence(
                "the network {kind} ({layers}, {weights})",
                kind=type(member).__name__,
                layers=size,
                weights=counted(weights, "weight"),
            )
        )
    return found


def _optimizers(group: Group) -> list[str]:
    """Describe the optimizers of `group`, for the "found ..." line."""
    names = [type(optimizer).__name__ for optimizer in group.optimizers]
    if len(names) > 1:
        return [sentence("the optimizers {names}", names=listing(names))]
    return [sentence("the optimizer {name}", name=listing(names))] if names else []


def loader(dataset: object) -> str:
    """Describe a DataLoader over `dataset`, for the "found ..." line."""
    size = length_of(dataset)
    amount = sentence("a stream") if size is None else counted(size, "sample")
    return sentence(
        "a DataLoader of {dataset} ({amount})", dataset=type(dataset).__name__, amount=amount
    )


def program(graph: ir.ProgramGraph) -> list[str]:
    """Describe a static program, for the "found ..." line."""
    # No size, so that many programs of one kind get one line.
    if updates := purpose.optimizers_in(graph):
        return [
            sentence("a static program that trains with {optimizers}", optimizers=listing(updates))
        ]
    return [sentence("a static program that updates no weights")]
