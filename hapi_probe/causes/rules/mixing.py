"""One sample's output depends on another sample's input."""

from __future__ import annotations

from typing import Any

import numpy as np

from hapi_probe.bridge import layers, tensors
from hapi_probe.causes.base import Cause, Rule, Training
from hapi_probe.causes.examiner import SeenStep
from hapi_probe.causes.mixing_trial import Mixing, MixingTrial
from hapi_probe.causes.rules.activations import place_of
from hapi_probe.errors import OUTSIDE_ERRORS
from hapi_probe.record import Note
from hapi_probe.sandbox.process import ChildFailed
from hapi_probe.step import Call, Step

_FEWEST_ROWS = 4
_MIXED = "Samples are mixed: in eval mode, a row's output changes with other rows of the batch."


class SamplesMixed(Rule):
    """The trial finds that rows mix, in a way that depends on their places in the batch.

    Contrastive scores and statistics of the batch treat all places alike. A graph network's rows
    are no samples of a loader, or come with links that have no row for each.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.is_done = not training.options.check
        self._mixing: Mixing | None = None
        self._is_tried = self._has_samples = False
        self._first_values: list[float] = []

    def on_forward(self, step: Step, call: Call) -> None:
        if call is not step.calls[0] or step.mode != "train":
            return
        given = tensors.arrays_in([call.args, call.kwargs])
        if not self._is_tried:
            self._is_tried = True
            if not call.partial and call.size >= _FEWEST_ROWS and given:
                self._try(step, call, given)
        self.is_done = self._mixing is None
        if self._mixing is not None and given and not self._has_samples:
            # With no loader to say so, rows are samples only if each step has others.
            self._first_values.append(float(tensors.to_numpy(given[0]).sum(dtype=float)))

    def _try(self, step: Step, call: Call, given: list[Any]) -> None:
        setup = self.training.setup
        is_square = [tuple(a.shape) == (call.size, call.size) for a in given]
        has_links = any(is_square[1:]) or any(a.shape[0] != call.size for a in given)
        if has_links:
            return
        try:
            if self.training.reporter.rank is not None:
                raise ChildFailed("it may wait for the other ranks")
            self._mixing = MixingTrial(setup, self.training.options, call).run()
        except (ChildFailed, *OUTSIDE_ERRORS) as error:
            self.training.reporter.emit(Note(f"Whether samples mix was not tried: {error}."))
        if self._mixing is not None:
            step.trace_calls()
            indices = None if call.batch is None else call.batch.indices
            if indices is not None and len(indices) == call.size and indices.min() >= 0:
                self._has_samples = True
                # A recurrent layer may be meant to read rows that follow each other in time.
                if self._mixing.given[:1] == (1,) and (np.diff(indices) == 1).all():
                    self._mixing = None

    def on_examined(self, seen: SeenStep) -> None:
        if (mixing := self._mixing) is None or seen.step.mode != "train":
            return
        if not self._has_samples:
            values = self._first_values
            scores = [c.shape for c in seen.calls if "entropy" in c.name or c.name == "nll_loss"]
            self.is_done = len(values) > 1
            if not (len(set(values)) > 1 and mixing.shape in scores and len(mixing.shape) == 2):
                return
        self.is_done = True
        if not mixing.is_even:
            self.found = _cause(self.training, mixing)
        for call in seen.calls if mixing.is_even else ():
            is_inside = self.training.name_of(call.layer) is not None
            if (
                call.name == "normalize"
                and call.given.get("axis") == 0
                and is_inside
                and call.shape[0] == call.rows
            ):
                self.found = Cause(
                    f"{_MIXED} {place_of(self.training, call)} works along axis 0 of "
                    f"{list(call.shape)}, which is the batch.",
                    "pass the axis of the features, usually axis=-1.",
                    self.training.name_of(call.layer),
                )


def _cause(training: Training, mixing: Mixing) -> Cause:
    named = layers.named_layers(training.setup.network)
    if mixing.inside is not None:
        return Cause(
            f"{_MIXED} It happens in {training.described(named[mixing.inside])}, which is given "
            f"{list(mixing.given)} and works along the batch axis.",
            "give it its axes in the order that it expects. Paddle's recurrent and attention "
            "layers take the batch first, unless time_major is set.",
            training.name_of(named[mixing.inside]),
        )
    where = "" if mixing.after is None else f" after {training.described(named[mixing.after])}"
    before = (
        "the network's output"
        if mixing.before is None
        else training.described(named[mixing.before])
    )
    return Cause(
        f"{_MIXED} It happens{where}{' and' * bool(where)} before {before}.",
        "look there for a reshape that should be a transpose, or for a wrong axis.",
        training.name_of(named[mixing.before or mixing.after or ""]),
    )
