"""Watch a script's operations, and give each to the `Trace` whose outputs it is computed from."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations import lineage
from hapi_probe.bridge.operations.tensor_map import TensorMap
from hapi_probe.bridge.operations.terms import (
    ADDITIONS,
    ALWAYS_NOTED,
    LOSSES,
    OF_ANY_TENSOR,
    Term,
    Trace,
)
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.errors import OUTSIDE_ERRORS, OnFault, best_effort

# These lead from an output to a metric. They are watched only to know whose result it is.
_TO_METRICS = frozenset(("softmax", "log_softmax", "concat", "stack", "flip", "topk"))
_RANK = operator.attrgetter("rank")


class TermTracer:
    """Follows outputs through the operations that a script makes outside the network's calls.

    Several traces may be open, since a script can use one step's outputs while another step runs.
    """

    def __init__(self, on_fault: OnFault) -> None:
        self.running: Trace | None = None  # it gets the terms that no output leads to
        self.has_left = False  # a tensor was turned into an array since the latest `follow`
        self._on_fault, self._watcher = on_fault, Watcher(self._install, lasting=True)
        self._open: set[Trace] = set()  # those that have followed any output
        self._terms: TensorMap[Term] = TensorMap()
        self._sources: TensorMap[frozenset[Trace]] = TensorMap()
        # The latest numbers that were computed from any outputs, also those of closed traces.
        self._numbers: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=64)
        self._ranks = itertools.count(1)
        self._on_loss: Callable[[Any, Any], None] | None = None
        self._has_inner_scores = self._is_busy = self._is_on = False
        self._wraps_all = False  # that takes milliseconds, so the wrappers stay during a pause
        self._wrappers = 0  # `Patches.made`, when ours had been set

    def new_trace(self, family: Trace | None = None, *, is_of_targets: bool = False) -> Trace:
        """Return a new `Trace`. One that `is_of_targets` gives way to any that it is used with."""
        return Trace(self._terms, family, 0 if is_of_targets else next(self._ranks))

    def follow(
        self, trace: Trace, outputs: Iterable[tuple[Any, Any]], rows: int, names: Any
    ) -> None:
        """Follow these `(name, tensor)` outputs through the operations in `names` (None: all)."""
        self._is_on, self.has_left = False, False
        self._has_inner_scores = self._on_loss is not None
        self.running, trace.names = trace, names
        self._open.add(trace)
        trace.follow(outputs := list(outputs), rows)
        for _, tensor in outputs:
            self._sources[tensor] = frozenset([trace])
        self._start()

    def await_loss(self, on_loss: Callable[[Any, Any], None]) -> None:
        """Call `on_loss(scores, labels)` before each classification loss, until `pause`.

        It may `follow` the scores, so that the loss becomes a term.
        """
        self._on_loss, self._has_inner_scores = on_loss, False
        self._start()

    def pause(self) -> None:
        self._is_on, self._on_loss = False, None
        if not (self._wraps_all and self._names is None):
            self._watcher.stop()
            self._wraps_all = False

    @property
    def is_watching(self) -> bool:
        return self._is_on and self._on_loss is None

    def resume(self) -> None:
        """Watch again after a `pause`, if any trace is open."""
        self.pause()
        if self._open:
            self._start()

    def close(self, trace: Trace) -> None:
        """Stop watching, and release the tensors of `trace`."""
        self._open.discard(trace)
        self.pause()
        self.running = None if self.running is trace else self.running
        self._terms.keep(lambda term: self._open and term.traces <= self._open)
        self._sources.keep(self._open.intersection)
        trace.clear()

    def on_before_backward(self, losses: Iterable[Any], running: Trace | None) -> None:
        """Add each loss to the `roots` of its trace, or else to those of the `running` one."""
        self.pause()
        for loss in losses:
            sources = self._sources_of([loss])
            for each in sources:
                each.is_in_a_loss = True
            if (trace := max(sources, key=_RANK, default=running)) is not None:
                trace.roots.append(trace.term_of(loss))

    def trace_of(self, values: Iterable[Any]) -> Trace | None:
        """Return the trace that some tensors or arrays are known to come from."""
        given = [each for value in values for each in (value, getattr(value, "base", None))]
        return max(self._sources_of(given), key=_RANK, default=None)

    def derive(self, results: Iterable[Any], given: Iterable[Any]) -> None:
        """Note that `results` were computed from the `given` tensors."""
        if sources := self._sources_of(given):
            for result in filter(tensors.is_tensor, results):
                self._sources[result] = sources

    def in_use(self) -> frozenset[Trace]:
        """Return the traces of which the script holds a tensor that is more than a number."""
        held = ((t, own) for t, own in self._sources.items() if isinstance(t, paddle.Tensor))
        return frozenset().union(*(own for tensor, own in held if tensors.count_of(tensor) > 1))

    def _sources_of(self, given: Iterable[Any]) -> frozenset[Trace]:
        return frozenset().union(*filter(None, map(self._sources.get, given))) & self._open

    @property
    def _names(self) -> frozenset[str] | None:
        """The names of the operations that the open traces need, or None for all."""
        each = [None if trace.is_watched_whole else trace.names for trace in self._open]
        return None if None in each else frozenset().union(*filter(None, each))

    @property
    def _awaits_loss(self) -> bool:
        return self._on_loss is not None and not self._has_inner_scores

    def _start(self) -> None:
        # Ours must be the outermost wrappers, or they would see the operations of the others.
        if not (self._wraps_all and self._names is None and self._wrappers == Patches.made):
            self._watcher.stop()
            self._watcher.start()
            self._wrappers = Patches.made
        self._is_on = True

    def _install(self, watcher: Watcher) -> None:
        self._wraps_all = (names := self._names) is None
        is_waiting = self._awaits_loss and not self._wraps_all
        for owner, attribute, name in _losses() if is_waiting else _operations(names):
            watcher.wrap(owner, attribute, functools.partial(self._around, name))
        watcher.wrap(paddle.Tensor, "numpy", self._to_numpy)

    def _to_numpy(self, convert: Any, tensor: Any, /, *args: Any, **named: Any) -> Any:
        array = convert(tensor, *args, **named)
        if self.is_watching and not self._is_busy:
            self.has_left = True
            self.derive([array], [tensor])
        return array

    def _around(self, name: str, operation: Any, /, *args: Any, **named: Any) -> Any:
        if self._is_busy or not self._is_on or (self._awaits_loss and name not in LOSSES):
            return operation(*args, **named)
        given = lineage.tensor_arguments(args, named)
        if self._on_loss is not None and name in LOSSES:
            with best_effort(f"watching {name}", self._on_fault, expected=OUTSIDE_ERRORS):
                self._on_loss(*given[:2])
        sources = self._sources_of(given)
        if (trace := max(sources, key=_RANK, default=self.running)) is None:
            return operation(*args, **named)
        operands = tuple(map(trace.term_of, given))
        is_noted = (any(operands) or name in OF_ANY_TENSOR) and trace.notes(name)
        if not (is_noted or sources):
            return operation(*args, **named)
        try:
            self._is_busy = True
            run = functools.partial(trace.lineage.run, name, operation) if is_noted else operation
            result = run(*args, **named)
            with best_effort(f"watching {name}", self._on_fault, expected=OUTSIDE_ERRORS):
                if is_noted:
                    trace.note(name, operation, args, named, given, operands, result)
                    self._note_number(name, given, operands, result)
                if sources:
                    self._pass_on(sources, trace, given, args[0] if name == "setitem" else result)
                if len(sources) > 1 and name != "stack":
                    trace.combine(sources, tensors.first_length([result]) or 0)
        finally:
            self._is_busy = False
        return result

    def _note_number(self, name: str, given: Any, operands: Any, result: Any) -> None:
        """Mark the term of `result` if it is a running total that an earlier step has added to."""
        if (term := self._terms.get(result)) is None or not term.is_number:
            return
        for tensor, operand in zip(given, operands, strict=True):
            if operand is not None:
                term.is_carried |= operand.is_carried
            elif name in ADDITIONS or name in OF_ANY_TENSOR:
                term.is_carried |= any(each() is tensor for each in self._numbers)
        if term.has_output:
            self._numbers.append(weakref.ref(result))

    def _pass_on(self, sources: frozenset[Trace], trace: Trace, given: Any, result: Any) -> None:
        """Note that an operation of `trace` has computed `result` from the outputs of `sources`."""
        trace.add_labels(each for each in given if not self._sources.get(each))
        for made in lineage.tensor_arguments([result], {}):
            self._sources[made] = sources
        if len(family := [each for each in sources if each.family is trace.family]) > 1:
            for each in family:
                each.is_mixed = True


@functools.lru_cache(16)
def _operations(names: frozenset[str] | None) -> list[tuple[Any, str, str]]:
    every = ((owner, attribute, attribute.strip("_")) for owner, attribute in lineage.operations())
    if names is None:
        return list(every)
    wanted = names | ALWAYS_NOTED | _TO_METRICS
    return [each for each in every if each[2] in wanted and each[0] is not paddle._legacy_C_ops]


@functools.cache
def _losses() -> list[tuple[Any, str, str]]:
    return [each for each in _operations(LOSSES) if each[2] in LOSSES]
