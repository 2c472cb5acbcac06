"""What the static captures share: turning the fetches of a step into entries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hapi_probe.bridge.static import ir
from hapi_probe.capture.collector import Collector, unused_reducers
from hapi_probe.errors import UnsupportedError
from hapi_probe.options import Options
from hapi_probe.record import Entry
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
    """Turns fetched values into entries.

    What was chosen must be fetched, or it is an error; a bare Probe takes what it can get.
    """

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
        self._recorded: set[str] = set()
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
        self._skipped[name] = reason

    def collect(
        self,
        step: Step,
        graph: ir.Graph,
        targets: Sequence[Target],
        values: Values,
        fed: Mapping[str, Sequence[ir.Mark]],
    ) -> None:
        """Fill in the step's entries. `fed` holds the variables of each fingerprint."""
        fed_shapes = [graph.variables[mark.key].shape for mark in fed["batch"]]
        batch_varies = any(shape[:1] == (-1,) for shape in fed_shapes)
        declared = {name: graph.variables[mark.key] for name, mark, _ in targets}

        def first_axes(entry: Entry, array: Any, kept: Any, rows: int) -> tuple[bool, bool]:
            # A declared length cannot be that of a batch which varies, even if they are equal.
            fixed = batch_varies and declared[entry.name].shape[:1] != (-1,)
            if fixed or entry.shape[:1] != (rows,):
                self._not_batched.add(entry.name)
            whole, shape = (
                entry.name not in self._not_batched,
                (array if kept is None else kept).shape,
            )
            moved = shape[:1] != entry.shape[:1]  # by `reduce`
            return whole, shape[:1] == (rows,) and (whole or moved)

        collector = Collector(self._options, step, self._reporter, first_axes, self._unit_axis)
        for name, marks in fed.items():
            collector.add_fingerprints(name, (values.get(mark) for mark in marks))
        empty = [name for name, mark, _ in targets if values[mark] is None]
        for name, mark, layer_class in targets:
            if name not in empty:
                entry = collector.add(name, "outputs", values[mark], layer_class)
                entry.dtype = "bfloat16" if declared[name].dtype == "bfloat16" else entry.dtype
                self._recorded.add(name)
        collector.finish()
        for name in empty:
            self._skipped[name] = NO_VALUE
        if empty and self._options.layers is not None:
            raise unfetchable(empty[0], NO_VALUE)

    def missing_outputs(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._skipped.items():
            by_reason.setdefault(reason, []).append(repr(name))
        lines = [f"Not recorded: {listing(names, 20)}; {why}." for why, names in by_reason.items()]
        return lines + unused_reducers(self._options, self._recorded)
