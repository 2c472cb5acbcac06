"""Describe the runs of a static program: what they update, how far, and in which mode they run."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.static import fetch, ir, purpose
from hapi_probe.errors import best_effort
from hapi_probe.rules.facts.evaluation import ForwardRun, ProgramClosed, Trainer
from hapi_probe.rules.facts.loop import OptimizerState, UpdateSize
from hapi_probe.step import RecorderProtocol, Step, TrainingSetup
from hapi_probe.trace.inputs import hash_of
from hapi_probe.trace.network_state import NetworkState
from hapi_probe.trace.sites import site_here
from hapi_probe.trace.update_sizes import VALUES_KEPT, UpdateSizes, spread
from hapi_probe.trace.updates import described

_LARGEST_MATRIX = 1 << 22  # a scope gives a variable only whole


class _Program:
    """The facts about a program that are read only once."""

    def __init__(self, graph: ir.ProgramGraph) -> None:
        self.graph, self.updates = graph, purpose.updates_in(graph)
        self.weights = hash(frozenset(self.updates.weights))
        self.operations = purpose.size_of(graph.program)
        self.loss = purpose.loss_of(graph)
        has_backward = any(not op.forward for op in graph.ops if op.type.endswith("_grad"))
        self.in_train_mode = {} if has_backward else purpose.in_train_mode(graph)
        self.needed_for = functools.lru_cache(maxsize=4)(graph.needed_for)


class ProgramLog:
    """Gathers the facts of one program's steps, or of those of a `Model` in static mode."""

    def __init__(
        self,
        setup: TrainingSetup,
        recorder: RecorderProtocol,
        state: NetworkState,
        sizes: UpdateSizes,
    ) -> None:
        self._setup, self._recorder, self._state, self._sizes = setup, recorder, state, sizes
        self._step: Step | None = None
        self._program: _Program | None = None
        self._optimizer: OptimizerState | None = None
        self._facts: list[object] = []
        self._has_failed = False

    def begin(self, step: Step) -> None:
        if self._setup.model is None:
            self._step = step
            fetch.observers.extend([self._before_run] * (not self._has_failed))
        elif step.mode == "train" and self._is_measured():
            weights = (each for each in self._setup.network.parameters() if not each.stop_gradient)
            shapes, rate = {w.name: w.shape for w in weights}, step.metrics.get("lr", math.nan)
            self._measure(step, 0, shapes, paddle.static.global_scope(), rate)

    def end(self, *, has_run: bool) -> list[object]:
        """Return the facts of the step."""
        self._stop_observing()
        facts, self._facts, self._step = self._facts, [], None
        if has_run:
            self._sizes.after_update()
        return facts if has_run else []

    def close(self) -> list[object]:
        self.end(has_run=False)
        return [ProgramClosed()]

    def optimizers(self) -> list[OptimizerState]:
        """Return the program's optimizer, if it has a scheduler."""
        if self._program is None or self._optimizer is None:
            return []
        scheduler = getattr(self._program.graph.program, "lr_scheduler", None)
        known = described(scheduler, self._state.numbers)
        return [self._optimizer._replace(scheduler=known)] if known else []

    def _stop_observing(self) -> None:
        if self._before_run in fetch.observers:
            fetch.observers.remove(self._before_run)

    def _before_run(self, graph: ir.ProgramGraph, call: fetch.RunCall) -> None:
        self._stop_observing()
        if (step := self._step) is None:
            return
        with step.clock, best_effort("reading the program", self._recorder.check_fault) as attempt:
            program = self._program = self._program or _Program(graph)
            if program.updates.weights and purpose.runs_updates(call):
                self._updating(step, program, call)
            elif program.in_train_mode and step.mode != "train":
                self._forward(program, call)
        self._has_failed = attempt.error is not None

    def _updating(self, step: Step, program: _Program, call: fetch.RunCall) -> None:
        """Note a run that updates weights, and add a `Trainer` fact if it is run in a new way."""
        state, site = self._state, site_here()
        if self._is_measured():
            found = fetch.learning_rate(
                program.graph.program, program.updates.learning_rate, call.scope
            )
            rate = math.nan if found is None else found
            self._measure(step, program.weights, program.updates.weights, call.scope, rate)
        if self._optimizer is None:
            self._optimizer = OptimizerState(
                program.weights, "", False, True, False, None, site.line
            )
        number = state.numbers.of(program.graph.program)
        if state.last_run != (number, site, step.mode):
            state.last_run = number, site, step.mode
            fetched = purpose.fetched_by(call, program.graph)
            omits_loss = bool(fetched and program.loss and program.loss.key not in fetched)
            known = False, number, program.operations, omits_loss
            self._facts.append(Trainer(program.weights, site, step.mode != "train", *known))

    def _forward(self, program: _Program, call: fetch.RunCall) -> None:
        """Add a `ForwardRun` fact, with the dropouts and batch norms that run in train mode."""
        if ForwardRun not in self._state.rules.reads:
            return
        self._state.last_run = None
        needed = program.needed_for(frozenset(purpose.fetched_by(call, program.graph)))
        found = [each for key, each in program.in_train_mode.items() if key in needed]
        dropouts = [name for name, is_dropout in found if is_dropout]
        batch_norms = [name for name, is_dropout in found if not is_dropout]
        batch = hash(tuple(hash_of(each, 4096) for each in tensors.arrays_in(dict(call.feed))))
        line, is_pir = site_here().line, program.graph.is_pir
        self._facts.append(ForwardRun(dropouts, batch_norms, batch, line, is_pir))

    def _is_measured(self) -> bool:
        """Return True if the coming update is to be measured. Otherwise only count it."""
        if not (is_due := self._sizes.is_due and UpdateSize in self._state.rules.reads):
            self._sizes.count()
        return is_due

    def _measure(
        self, step: Step, number: int, shapes: Mapping[str, Sequence[int]], scope: Any, rate: float
    ) -> None:
        names = [n for n, s in shapes.items() if len(s) > 1 and math.prod(s) <= _LARGEST_MATRIX]
        read = functools.partial(_thinned, scope, spread(names))
        self._sizes.begin(number, read, step, self._state.steps, rate)


def _thinned(scope: Any, names: Sequence[str]) -> list[np.ndarray]:
    whole = (fetch.stored_value(name, scope) for name in names)
    return [each.reshape(-1)[:: each.size // VALUES_KEPT | 1] for each in whole if each is not None]
