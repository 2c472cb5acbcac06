"""What the static back ends share: turning the fetches of a step into entries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hapi_probe.bridge.static import ir
from hapi_probe.capture.collector import Collector
from hapi_probe.errors import UnsupportedError
from hapi_probe.options import Options
from hapi_probe.record import Entry, Samples
from hapi_probe.step import Reporter, Step
from hapi_probe.text import listing

Values = Mapping[ir.Mark, np.ndarray | None]
NO_VALUE = "Paddle returned no value for it, as happens when a fuse pass has removed it"


class Target(NamedTuple):
    """A series, and the variable that holds it."""

    name: str
    mark: ir.Mark
    layer_class: str


def unfetchable(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} cannot be fetched: {reason}. Choose a variable that is computed from it"
        + (", or turn the pass off in the BuildStrategy." if reason is NO_VALUE else ".")
    )


class FetchCollector:
    """What was chosen must be fetched, or it is an error; a bare Probe takes what it can get."""

    def __init__(
        self,
        options: Options,
        reporter: Reporter,
        unit_axis: Callable[[tuple[int, ...]], int],
    ) -> None:
        if others := [repr(kind) for kind in options.capture if kind != "outputs"]:
            raise UnsupportedError(
                f"In static mode a Probe records outputs only, and `capture` holds "
                f"{listing(others)}. Leave that out, or train in dynamic mode."
            )
        self._options, self._reporter, self._unit_axis = options, reporter, unit_axis
        self._skipped: dict[str, str] = {}
        self._empty: list[str] = []
        self._not_batched: set[str] = set()

    def fetchable(self, graph: ir.Graph, targets: Iterable[Target]) -> list[Target]:
        kept = []
        for target in targets:
            if (reason := graph.obstacle(target.mark)) is None:
                kept.append(target)
            else:
                self.refuse(target.name, reason)
        return kept

    def refuse(self, name: str, reason: str) -> None:
        if self._options.layers is not None:
            raise unfetchable(name, reason)
        self.skip(name, reason)

    def skip(self, name: str, reason: str) -> None:
        self._skipped[name] = reason

    def entries(
        self,
        step: Step,
        graph: ir.Graph,
        targets: Sequence[Target],
        values: Values,
        fed: Mapping[str, Sequence[ir.Mark]],
    ) -> tuple[list[Entry], Samples | None]:
        """`fed` holds the variables of each fingerprint."""
        collector = Collector(self._options, step, self._reporter, self._unit_axis)
        for name, marks in fed.items():
            collector.add_fingerprints(name, (values.get(mark) for mark in marks))
        fed_shapes = [graph.variables[mark.key].shape for mark in fed["batch"]]
        batch_varies = any(shape[:1] == (-1,) for shape in fed_shapes)
        for name, mark, layer_class in targets:
            if (array := values[mark]) is None:
                self.skip(name, NO_VALUE)
                self._empty += [] if self._options.layers is None else [name]
                continue
            variable = graph.variables[mark.key]
            entry = collector.add(name, "outputs", array, layer_class)
            if variable.dtype == "bfloat16":
                entry.dtype = variable.dtype
            # A declared length cannot be that of a batch which varies, even if they are equal.
            fixed = batch_varies and variable.shape[:1] != (-1,)
            if fixed or array.shape[:1] != (step.batch_size,):
                self._not_batched.add(name)

        def batch_axes(entry: Entry, kept: tuple[int, ...]) -> tuple[bool, bool]:
            whole = entry.name not in self._not_batched
            moved = kept[:1] != entry.shape[:1]  # by `reduce`
            return whole, kept[:1] == (step.batch_size,) and (whole or moved)

        return collector.finish(batch_axes)

    def confirm(self) -> None:
        empty, self._empty = self._empty, []
        if empty:
            raise unfetchable(empty[0], NO_VALUE)

    def missing_outputs(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._skipped.items():
            by_reason.setdefault(reason, []).append(repr(name))
        return [f"Not recorded: {listing(names, 20)}; {why}." for why, names in by_reason.items()]
