"""Find the steps of a static-mode script: each run of a program that is fed data."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.static import ir, purpose
from hapi_probe.bridge.static.fetch import DATASET_METHODS, RunCall
from hapi_probe.capture.samples.figures import NOT_PROVEN
from hapi_probe.capture.static.choices import Choices
from hapi_probe.capture.static.found import (
    FoundProgramCapture,
    LossForm,
    loss_like,
    possible_losses,
)
from hapi_probe.capture.static.program import ProgramCapture
from hapi_probe.common.text import sentence, translatable, translated
from hapi_probe.errors import RecordingWarning, UnknownNameError, warn
from hapi_probe.loops.automatic import lazy_session
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import LoaderPass, Loaders, Origin
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.loops.automatic.step_metrics import Objectives
from hapi_probe.options import as_tuple
from hapi_probe.record import Note
from hapi_probe.step import TrainingSetup

# A script may build or load a program for each epoch.
_MOST_PROGRAMS = 8
_PRUNED = translatable(
    "No variables were recorded from runs that prune their program: fetching more would change "
    "what they compute."
)


@dataclasses.dataclass
class _Program:
    """A program that has been fed, and how its runs are recorded."""

    graph: ir.ProgramGraph
    capture: ProgramCapture
    trains: bool
    size: int
    setup: TrainingSetup = dataclasses.field(
        default_factory=lambda: TrainingSetup(None, static=True)
    )
    runs: int = 0


class ProgramSteps:
    """Wraps `Executor.run`, and makes a step of each run that is fed data.

    A name in the `layers` option has to be in one of the programs, not in all.
    """

    def __init__(
        self,
        lazy_session: LazySession,
        loaders: Loaders,
        pending: PendingSteps,
        failures: Failures,
        may_begin: Callable[[], bool],
        objectives: Callable[[], Objectives],
    ) -> None:
        self._lazy_session, self._loaders, self._pending = lazy_session, loaders, pending
        self._failures, self._may_begin, self._objectives = failures, may_begin, objectives
        self._programs: dict[tuple[int, bool, frozenset[str]], _Program] = {}
        self._has_reader: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        chosen = lazy_session.recorder.options.layers
        self._chosen = () if chosen is None else as_tuple(chosen)
        self._matched: set[int] = set()
        self._loss_form: LossForm | None = None  # of the latest program that has a backward pass
        self._source: LoaderPass | None = None
        self._is_running = False
        self.unseen: str | None = None  # the Executor method whose steps could not be seen

    def open(self, patches: Patches) -> None:
        patches.wrap(paddle.static.Executor, "run", self._run)
        for method in DATASET_METHODS:
            patches.wrap(paddle.static.Executor, method, functools.partial(self._unseen, method))

    def forget(self) -> None:
        self._programs.clear()
        self._source = None

    def _run(self, run: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(run, executor)
        if self._is_running or not self._may_begin():
            return run(*args, **kwargs)
        call = RunCall(args, kwargs)
        if not self._is_fed(call):
            return run(*args, **kwargs)
        try:
            self._is_running, begun = True, None
            with self._failures:
                with self._lazy_session.guarded("following a run of a program"):
                    begun = self._begin(call)
                return run(*args, **kwargs) if begun is None else self._step(run, call, *begun)
        finally:
            self._is_running = False

    def _is_fed(self, call: RunCall) -> bool:
        if not ir.is_program(call.program):
            return False
        if not call.feed and call.program not in self._has_reader:
            self._has_reader[call.program] = purpose.is_fed_by_reader(call.program)
        return bool(call.feed) or self._has_reader[call.program]

    def _begin(self, call: RunCall) -> tuple[_Program, ModeEvidence] | None:
        lazy_session, loaders = self._lazy_session, self._loaders
        inputs = list(call.feed.values())
        given = tensors.arrays_in(inputs)
        fetched = loaders.holding(given)
        fetched = fetched or loaders.next_in_line(tensors.first_length(given), self._source)
        program = self._program_of(call)
        mode = "train" if program.trains and purpose.runs_updates(call) else "eval"
        if not lazy_session.takes(is_incidental=fetched is None and mode != "train"):
            return None
        program.runs += 1
        if program.runs > 1 and mode == "train" and lazy_session.misspelt is not None:
            raise lazy_session.misspelt  # by now every program of the training loop has run
        self._source = None if fetched is None else fetched.source
        if fetched is not None:
            fetched.batch.mode = mode
            loaders.confirm(fetched, mode)
        lazy_session.follow(program.setup, program.capture)
        if purpose.prunes(call) and self._lazy_session.recorder.options.layers != []:
            lazy_session.recorder.emit(Note(translated(_PRUNED)))
        rows = program.capture.batch_size(call)
        outcome = self._pending.begin(mode, fetched, Origin(0, mode == "train"), True, inputs, rows)
        outcome.mode = mode
        return program, outcome

    def _step(self, run: Any, call: RunCall, program: _Program, outcome: ModeEvidence) -> Any:
        session, step, failure = self._lazy_session.session, outcome.step, None
        try:
            returned = program.capture.run(run, call, step)
            if step.mode == "train" and "loss" in step.metrics:
                self._name_columns(step.metrics, program, outcome.epoch)
            return returned
        except BaseException as error:
            failure = error
            session.guard.blame_feed(step, program.graph, call.feed, error)
            raise
        finally:
            try:
                session.steps.end(failure)
            finally:
                failure, step.inputs = None, ()
                if step in session.steps.unsettled:
                    outcome.seconds = session.clock.lap()
                    self._pending.add(outcome)
                    self._pending.store()

    def _name_columns(
        self, metrics: dict[str, Any], program: _Program, epoch: LoaderPass | None
    ) -> None:
        """Give programs that take turns with other optimizers their own `loss_N` and `lr_N`."""
        weights, rate = program.capture.updates
        optimizer = hash((frozenset(weights), rate))  # each optimizer has a variable for its rate
        columns = self._objectives().columns([metrics.pop("loss")], [optimizer], epoch)
        if "loss" not in columns and "lr" in metrics:
            metrics[next(iter(columns)).replace("loss", "lr")] = metrics.pop("lr")
        metrics |= columns

    def _program_of(self, call: RunCall) -> _Program:
        """Return the cached `_Program` for `call`. A program that has changed is read again."""
        key = id(call.program), purpose.prunes(call), frozenset(call.feed)
        known = self._programs.pop(key, None)
        if known is not None and purpose.size_of(call.program) != known.size:
            self._lazy_session.session.unfollow(known.capture)
            known = None
        self._programs[key] = known = known or self._read(call.program, *key[1:])
        if len(self._programs) > _MOST_PROGRAMS:
            oldest = self._programs.pop(next(iter(self._programs)))
            self._lazy_session.session.unfollow(oldest.capture)
        return known

    def _read(self, program: Any, is_pruned: bool, fed: frozenset[str]) -> _Program:
        recorder, graph = self._lazy_session.recorder, ir.ProgramGraph.of(program)
        own = self._chosen_in(graph)
        layers = [] if is_pruned else None if recorder.options.layers is None else own
        trains, kinds = purpose.trains(graph), recorder.options.capture
        if (loss := purpose.loss_of(graph)) is not None:
            if self._loss_form is None:
                # Evaluations so far are read again, to find their loss. They stay under keys that
                # no run has, since closing one would tell the rules that it has ended.
                for key in [key for key, known in self._programs.items() if not known.trains]:
                    self._programs[-key[0], key[1], key[2]] = self._programs.pop(key)
            self._loss_form = LossForm.of(graph, loss)
        # A program for evaluation may be given no labels, as long as nothing of them is fetched.
        wanted = {each.name for each in graph.variables.values() if each.role is ir.Role.FED}
        is_whole = not is_pruned and (trains or not fed or wanted <= fed)
        loss = (loss or loss_like(graph, self._loss_form)) if is_whole else None
        if loss is None and self._loss_form and is_whole and possible_losses(graph):
            recorder.emit(Note(translated(NOT_PROVEN)))
        if not trains:  # nobody expects gradients of an evaluation that has other things to keep
            kinds = tuple(kind for kind in kinds if "gradients" not in kind) or kinds
        options = dataclasses.replace(recorder.options, layers=layers, capture=kinds)
        self._lazy_session.found(lazy_session.program(graph))
        capture = FoundProgramCapture(graph, loss, options, recorder, is_whole)
        return _Program(graph, capture, trains, purpose.size_of(program))

    def _chosen_in(self, graph: ir.ProgramGraph) -> list[Any]:
        """Return the items of `layers` that `graph` has, and note one that no program has had."""
        choices, own, error = Choices(graph), [], None
        for number, item in enumerate(self._chosen):
            try:
                choices.for_layers([item])
            except UnknownNameError as unknown:
                error = error or (None if number in self._matched else unknown)
            else:
                self._matched.add(number)
                own.append(item)
        self._lazy_session.misspelt = error
        return own

    def _unseen(self, method: str, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run an Executor `method` whose steps cannot be recorded, and warn about it once."""
        if self.unseen is None and self._may_begin():
            self.unseen = method
            message = sentence(
                "{method} runs its steps inside Paddle, where a Probe cannot see them. To have "
                "them recorded, feed the batches with executor.run(program, feed=...).",
                method=method,
            )
            self._lazy_session.recorder.emit(Note(message))
            warn(RecordingWarning(message))
        return run(*args, **kwargs)
