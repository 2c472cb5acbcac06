"""The rule `weights-not-loaded`."""

from __future__ import annotations

import collections
from typing import Any

from hapi_probe.record import Finding
from hapi_probe.rules.base import NOT_LEARNING, Rule
from hapi_probe.rules.facts.loop import Progress
from hapi_probe.rules.facts.weights import StateLoaded
from hapi_probe.text import listing, sentence

_RENAMED_SHARE = 1 / 3


class WeightsNotLoaded(Rule):
    """Nothing of a checkpoint matched, or much of it fits weights that got nothing.

    `set_state_dict` skips a key that it does not know, so training goes on from random weights. A
    new head, or a backbone that is taken from a larger checkpoint, is not reported. A script may
    try again with other names, so this is reported once a step has run. Only a call that is made
    while the Probe is active is seen.

    Example:
        network.set_state_dict(checkpoint)  # its keys begin with "model."

    Use instead:
        network.set_state_dict({k.removeprefix("model."): v for k, v in checkpoint.items()})
    """

    code = "weights-not-loaded"
    reads = (StateLoaded, Progress)
    hides = NOT_LEARNING

    def __init__(self) -> None:
        self._findings: dict[int, Finding | None] = {}  # of each layer's latest load

    def check(self, fact: StateLoaded | Progress) -> Finding | None:
        if isinstance(fact, StateLoaded):
            self._findings[fact.layer] = self._judge(fact) if fact.unused else None
            return None
        findings, self._findings = self._findings, {}
        return next(filter(None, findings.values()), None)

    def _judge(self, load: StateLoaded) -> Finding | None:
        # The lengths count in any order, since a matrix from another framework may be transposed.
        shapes = [entry.shape for entry in load.unused.values() if entry.shape is not None]
        places, spare = (
            collections.Counter(tuple(sorted(shape)) for shape in each)
            for each in (load.missing.values(), shapes)
        )
        is_partial = len(load.missing) < len(load.own)
        if is_partial and (places & spare).total() < _RENAMED_SHARE * load.entries:
            return None
        evidence = sentence(
            "{unused:,} of the checkpoint's {entries:,} entries matched no parameter, and "
            "{missing:,} of {kind}'s {own:,} keep their values. It has {keys}; wanted are "
            "{wanted}.",
            unused=len(load.unused),
            entries=load.entries,
            missing=len(load.missing),
            kind=load.kind,
            own=len(load.own),
            keys=listing(map(repr, load.unused), 3),
            wanted=listing(map(repr, load.missing), 3),
        )
        place = sentence("It was loaded at {line}.", line=load.line) if load.line else ""
        return self.finding([evidence, place], _fix_for(load, shapes), load.line)


def _fix_for(load: StateLoaded, shapes: list[tuple[int, ...]]) -> str:
    """New names help only if the entries then fit. The last layer, a new head, need not."""
    if inner := [key for key, entry in load.unused.items() if entry.is_dict]:
        return sentence("load the inner dict, as in state[{key!r}].", key=inner[0])
    spare: collections.Counter[Any] = collections.Counter(shapes)
    head = load.own[-1].rpartition(".")[0] if load.own else ""
    unfit, is_transposed = [], False
    for name, wanted in load.missing.items():
        shape = next((each for each in (wanted, wanted[::-1]) if spare[each]), None)
        spare[shape] -= shape is not None
        is_transposed |= shape not in (None, wanted)
        unfit += [name] if shape is None and name.rpartition(".")[0] != head else []
    if unfit and (len(unfit) == len(load.missing) or spare.total()):
        return sentence(
            "build the network that this checkpoint was saved from, or load another file: it has "
            "nothing of the shape {shape} for {name!r}.",
            shape=list(load.missing[unfit[0]]),
            name=unfit[0],
        )
    if is_transposed:
        return sentence(
            "rename the checkpoint's keys to those of network.state_dict(), and transpose the "
            "matrices, as those of PyTorch's Linear need."
        )
    return sentence("rename the checkpoint's keys to those of network.state_dict().")
