"""Capture for a static program that the user runs with an Executor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hapi_probe.bridge import tensors
from hapi_probe.bridge.layers import unit_axis_finder
from hapi_probe.bridge.static import fetch, ir, purpose
from hapi_probe.bridge.static.fetch import ExtraFetches, RunCall
from hapi_probe.capture.static.choices import Choices
from hapi_probe.capture.static.fetched import (
    NO_VALUE,
    FetchCollector,
    Values,
    marks_for,
    unfetchable,
)
from hapi_probe.common.text import sentence
from hapi_probe.errors import OptionError, best_effort
from hapi_probe.options import Options
from hapi_probe.record import MEMORY, RESERVED_COLUMNS, WEIGHT_KINDS, Lack
from hapi_probe.step import Capture, RecorderProtocol, Step


class ProgramCapture(Capture):
    """Adds the chosen variables and the metrics to the fetches of the user's runs of a program."""

    of_samples: Sequence[ir.Mark] = ()  # the variables to fetch for `take_samples`

    def __init__(
        self, program: Any, metrics: Mapping[str, Any], options: Options, recorder: RecorderProtocol
    ) -> None:
        fetch.refuse_unprobeable(program)
        self._fetched = FetchCollector(options, recorder, unit_axis_finder(()))
        self.graph = self._graph = graph = ir.ProgramGraph.of(program)
        self.updates = purpose.updates_in(graph)
        choices = Choices(graph)
        outputs = choices.for_layers(options.layers)
        has_weights = not self._fetched.kinds.isdisjoint(WEIGHT_KINDS)
        weights = choices.weights_for(options.layers, outputs) if has_weights else []
        self._targets = self._fetched.of_each_kind(graph, outputs, weights)
        self._lacks_weights = has_weights and bool(outputs) and not weights
        if not isinstance(metrics, Mapping):
            raise OptionError(
                sentence('`metrics` is a dict of variables, as in metrics={{"loss": loss}}.')
            )
        self._metrics = {name: self._metric(name, item, choices) for name, item in metrics.items()}
        self._fed = [v for v in graph.variables.values() if v.role is ir.Role.FED]
        # A variable whose first dimension is -1 shows the batch size best, so those come first.
        self._sized = sorted(self._fed, key=lambda variable: variable.shape[:1] != (-1,))
        self._fetcher = ExtraFetches(graph)
        self._values: Values = {}
        self._on_fault = recorder.fault
        self.chosen = list(dict.fromkeys(target.name for target in self._targets))
        self.layer_classes = {target.name: target.layer_class for target in self._targets}

    def batch_size(self, call: RunCall) -> int:
        """Return the number of rows that `call` feeds, or 0 if it feeds nothing."""
        for variable in self._sized:
            value = call.feed.get(variable.name)
            length = len(value) if isinstance(value, list | tuple) else tensors.first_length(value)
            if length:
                return length
        return 0

    def run(self, run: Any, call: RunCall, step: Step) -> Any:
        """Call the executor's `run` with the step's extra fetches. Return the user's results."""
        marks = list(self._metrics.values())
        marks += self.of_samples if step.keeps_samples else ()
        if step.recorded:
            marks += marks_for(step, self._targets)
            marks += [ir.Mark(v.key) for v in self._fed if v.name in call.feed]
        if step.mode == "train":
            rate = fetch.learning_rate(self._graph.program, self.updates.learning_rate, call.scope)
            if rate is not None:
                step.metrics["lr"] = rate
        returned, values = self._fetcher.run(run, call, marks)
        for name, mark in self._metrics.items():
            if (value := values[mark]) is None:
                raise unfetchable(self._graph.variables[mark.key].name, NO_VALUE)
            step.metrics[name] = float(value.mean(dtype=np.float64))
        if step.recorded:
            self._values = values
        if self.of_samples and step.keeps_samples:
            with step.clock, best_effort("reading the samples", self._on_fault):
                self.take_samples(step, values)
        return returned

    def take_samples(self, step: Step, values: Values) -> None:
        """Fill in `step.per_sample` from the values of `of_samples`."""

    def on_step_end(self, step: Step) -> None:
        values, self._values = self._values, {}
        if step.recorded:
            fed = {"batch": [ir.Mark(variable.key) for variable in self._fed]}
            self._fetched.collect(step, self._graph, self._targets, values, fed)

    def missing_outputs(self) -> list[str | Lack]:
        lines = self._fetched.missing_outputs()
        if self._lacks_weights:
            lines.append(
                sentence(
                    "No weights were recorded: nothing in `layers` is a parameter or is computed "
                    "from one. Name a parameter, such as 'fc_0.w_0', or a layer's output."
                )
            )
        return lines

    def _metric(self, name: str, item: Any, choices: Choices) -> ir.Mark:
        if not isinstance(name, str) or (name in RESERVED_COLUMNS and name not in MEMORY):
            raise OptionError(
                sentence(
                    "{name!r} cannot name a metric. Give it another name in `metrics`.", name=name
                )
            )
        target = choices.one(item, "metrics")
        if reason := self._graph.obstacle(target.mark):
            raise unfetchable(target.name, reason)
        shape = self._graph.variables[target.mark.key].shape
        if any(length > 1 for length in shape):
            raise OptionError(
                sentence(
                    "`metrics` takes single numbers, and {name!r} has the shape {shape}. Give its "
                    "mean, or record all of it through `layers`.",
                    name=name,
                    shape=list(shape),
                )
            )
        return target.mark
