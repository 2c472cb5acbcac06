"""A checkpoint that was loaded, and matched few of the weights."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from paddle.nn import Layer

from hapi_probe import text
from hapi_probe.bridge import functions, tensors
from hapi_probe.causes.base import Cause, Rule, Training
from hapi_probe.step import Step

_RENAMED_SHARE = 1 / 3


class WeightsNotLoaded(Rule):
    """Nothing matched, or much was left over that fits weights which got nothing.

    A new head, or a backbone taken from a larger checkpoint, leaves no such pairs. A script may try
    again with other names, so it is told once a step has run.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._causes: dict[int, Cause | None] = {}

    def on_state_loaded(
        self, step: Step | None, layer: Layer, state: Mapping[str, Any], unused: Sequence[str]
    ) -> None:
        self._causes[id(layer)] = None
        if not unused:
            return
        own = layer.state_dict()
        by_own_name = {tensor.name for tensor in own.values()}  # use_structured_name=False
        left = [key for key in unused if key not in by_own_name and "@@" not in str(key)]
        missing = {name: t for name, t in own.items() if name not in state or name in unused}
        missing = {name: t for name, t in missing.items() if t.name not in state}
        places = collections.Counter(map(_kind, missing.items()))
        fitting = places & collections.Counter(_kind((key, state[key])) for key in left)
        if not left or (len(missing) < len(own) and fitting.total() < _RENAMED_SHARE * len(state)):
            return
        line = functions.line_of(sys._getframe())
        inner = [key for key in left if isinstance(state[key], Mapping)]
        fix = _fix_for({key: state[key] for key in left}, missing, own)
        self._causes[id(layer)] = Cause(
            f"{len(left):,} of the checkpoint's {text.counted(len(state), 'entry', 'entries')} "
            f"matched no parameter{'' if line is None else f' at {line}'}, and {len(missing):,} "
            f"of {type(layer).__name__}'s {len(own):,} keep their values. It has "
            f"{text.listing(map(repr, left), 3)}; wanted are "
            f"{text.listing(map(repr, missing), 3)}.",
            f"load the inner dict, as in state[{inner[0]!r}]." if inner else fix,
        )

    def wants_every_step(self) -> bool:
        return bool(self._causes)

    def on_step_end(self, step: Step) -> None:
        if self._causes:
            self.close()

    def close(self) -> None:
        self.found, self._causes = next(filter(None, self._causes.values()), None), {}


def _kind(entry: tuple[Any, Any]) -> tuple[int, ...] | None:
    """Its lengths in any order, since a matrix from another framework may be transposed."""
    return tuple(sorted(entry[1].shape)) if tensors.is_tensor(entry[1]) else None


def _fix_for(left: Mapping[str, Any], missing: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """New names help only if the entries then fit. The last layer, a new head, need not."""
    shapes = [tuple(value.shape) for value in left.values() if tensors.is_tensor(value)]
    spare: collections.Counter[Any] = collections.Counter(shapes)
    head = [*own][-1].rpartition(".")[0]
    unfit, turned = [], False
    for name, weight in missing.items():
        shape = next(
            (s for s in (tuple(weight.shape), tuple(weight.shape)[::-1]) if spare[s]), None
        )
        spare[shape] -= shape is not None
        turned |= shape not in (None, tuple(weight.shape))
        unfit += [name] if shape is None and name.rpartition(".")[0] != head else []
    if unfit and (len(unfit) == len(missing) or spare.total()):
        return (
            f"build the network that this checkpoint was saved from, or load another file: it has "
            f"nothing of the shape {list(missing[unfit[0]].shape)} for {unfit[0]!r}."
        )
    also = ", and transpose the matrices, as those of PyTorch's Linear need" * turned
    return f"rename the checkpoint's keys to those of network.state_dict(){also}."
