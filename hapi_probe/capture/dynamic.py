"""The back end for networks that run in dynamic mode."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hapi_probe.bridge import layers as bridge
from hapi_probe.bridge import tensors
from hapi_probe.capture import samples
from hapi_probe.capture.axes import BatchAxes, unit_axis_finder
from hapi_probe.capture.collector import Collector
from hapi_probe.capture.gradients import Gradients
from hapi_probe.capture.selection import Selection
from hapi_probe.capture.tracer import Tracer
from hapi_probe.options import Options
from hapi_probe.record import WEIGHT_KINDS, Entry, Note, Samples
from hapi_probe.step import Reporter, Step, TrainingSetup
from hapi_probe.text import listing


class DynamicBackend:
    def __init__(
        self,
        setup: TrainingSetup,
        options: Options,
        reporter: Reporter,
        tapping: Iterable[Any] = (),
    ) -> None:
        self._setup, self._options, self._reporter = setup, options, reporter
        self._selection = selection = Selection(options.layers, setup.network, tapping)
        self._kinds = {k for k in options.capture if not (reporter.rank and k in WEIGHT_KINDS)}
        self._parameters = selection.parameters() if self._kinds.intersection(WEIGHT_KINDS) else {}
        self._all_parameters = list(bridge.named_parameters(setup.network).values())
        self._entry_points = bridge.entry_points(setup.network)
        self._tracer = Tracer(
            selection,
            self._take,
            inputs="inputs" in self._kinds,
            on_repeat=self._follow if "gradients" in self._kinds else None,
            on_fault=reporter.fault,
        )
        self._axes = BatchAxes(selection, options)
        self._unit_axis = unit_axis_finder(selection.named.values())
        self._sample_loss = samples.unreduced(setup.loss)
        self._hooks = bridge.Hooks()
        self._collector: Collector | None = None
        self._gradients: Gradients | None = None
        self._awaits_batch = False
        self._had_gradient: dict[str, bool] = {}

    @property
    def chosen(self) -> Sequence[str]:
        return self._selection.labels

    def layer_classes(self) -> dict[str, str]:
        return {name: type(layer).__name__ for name, layer in self._selection.named.items()}

    def begin(self, step: Step) -> None:
        collector = self._collector = Collector(
            self._options, step, self._reporter, self._unit_axis
        )
        training = step.mode == "train"
        if training or step.first_of_pass:  # weights do not change within an evaluation
            if not self._reporter.rank:
                collector.add_fingerprints("weights", self._all_parameters)
            for name, parameter in self._parameters.items() if "weights" in self._kinds else ():
                collector.add(name, "weights", parameter).trainable = not parameter.stop_gradient
        collector.add_fingerprints("labels", (t for _, t in tensors.parts(step.labels)))
        if training and not self._kinds.isdisjoint(("gradients", "weight_gradients")):
            parameters = self._parameters if "weight_gradients" in self._kinds else {}
            self._gradients = Gradients(
                step, self._setup.optimizers, parameters, self._reporter.fault
            )
        self._awaits_batch = True
        for layer in self._entry_points:
            self._hooks.before(layer, self._note_batch)
        if self._selection.labels:
            self._tracer.start()

    def finish(self, step: Step) -> tuple[list[Entry], Samples | None]:
        collector = self._collector
        assert collector is not None
        if self._gradients is not None:
            self._take_gradients(self._gradients, collector)
        self.release()
        if not step.per_sample:
            step.per_sample = samples.per_sample(step, self._sample_loss)
        return collector.finish(self._axes.for_step(step, collector.shapes()))

    def confirm(self) -> None:
        self._selection.confirm_taps()

    def release(self) -> None:
        self._tracer.stop()
        self._hooks.remove()
        if self._gradients is not None:
            self._gradients.remove()
        self._collector = self._gradients = None

    def missing_outputs(self) -> list[str]:
        if missed := [repr(name) for name, had in self._had_gradient.items() if not had]:
            reason = "they are frozen, are integers, or do not lead to the loss"
            self._reporter.emit(Note(f"No gradient reached {listing(missed, 50)}: {reason}."))
        return self._selection.missing_outputs()

    def _note_batch(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._awaits_batch and self._collector is not None:
            self._awaits_batch = False
            given = (tensor for _, tensor in tensors.parts([args, kwargs]))
            try:
                with self._collector.step.in_hook():
                    self._collector.add_fingerprints("batch", given)
            except Exception as error:
                self._reporter.fault("taking the batch's fingerprint", error)

    def _take(self, name: str, kind: str, tensor: Any, layer_class: str) -> None:
        assert self._collector is not None
        with self._collector.step.in_hook():
            if kind in self._kinds:
                self._collector.add(name, kind, tensor, layer_class)
            if "gradients" in self._kinds:
                self._follow(name, kind, tensor, layer_class)

    def _follow(self, name: str, kind: str, tensor: Any, layer_class: str) -> None:
        if self._gradients is not None and kind == "outputs":
            self._gradients.follow(name, kind, tensor, layer_class)

    def _take_gradients(self, gradients: Gradients, collector: Collector) -> None:
        found = [(n, "gradients", g, cls) for n, g, cls in gradients.of_outputs()]
        found += [(n, "weight_gradients", g, "") for n, g in gradients.of_weights()]
        for name, kind, gradient, layer_class in found:
            self._had_gradient[name] = self._had_gradient.get(name) or gradient is not None
            if gradient is not None:
                collector.add(name, kind, gradient, layer_class).trainable = kind != "gradients"
