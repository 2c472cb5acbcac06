"""Find where a non-finite value was born, and which rows of the batch gave rise to it.

Not every such value does harm: an attention mask is full of -inf. So a pass that heals each one
as it appears lists the sources, and then each source in turn is left alone to see if it suffices.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import layers, rerun
from hapi_probe.diagnose.scene import Scene, as_list, is_spoiled, mapped
from hapi_probe.diagnose.trial import Sighting, Site, Trial, attempt

# Bounds on the extra passes of one search.
_MOST_SOURCES = 32
_MOST_ROW_PASSES = 64


@dataclass
class Origin:
    """`kind` is "input", "label", "weight", "layer", "loss", "gradient" or "unknown"."""

    kind: str
    name: str | None = None  # of the layer or the parameter; "" is the network itself
    rows: list[int] = field(default_factory=list)
    every_row: bool = False
    sighting: Sighting | None = None
    others: list[str] = field(default_factory=list)  # further parameters that are affected
    born_in: str | None = None  # for a gradient: the layer whose backward pass made it


def of_loss(first: Trial) -> Origin:
    """The origin of a non-finite loss, given a plain pass through its scene."""
    scene = first.scene
    if not first.fails:
        return _outside_the_network(first) if scene.loss is None else Origin("unknown")
    healed = attempt(scene, _heal_all) if first.sightings else None
    if healed is not None and not healed.fails:
        return _at(_first_sufficient(first, healed), first)
    if first.outputs_spoiled:  # the loss is no judge, since it fails on finite outputs as well
        bare = Scene(scene.network, scene.calls, [], None, scene.batch_size)
        first = Trial(bare).run()
        return _at(_first_sufficient(first, attempt(bare, _heal_all) or first), first)
    if labels := [s for s in first.sightings if s.site.side == "label"]:
        return _at(labels[0], first)
    return _with_rows(Origin("loss"), _rows_with_bad_loss(first), scene.batch_size)


def of_gradient(first: Trial, seen: list[str]) -> Origin:
    """The origin of non-finite gradients under a finite loss; `seen` names the real step's."""
    scene = first.scene
    if not first.fails:
        return Origin("unknown", _nearest_to_loss(first, seen), others=seen)
    if first.sightings:  # a ReLU can hide a NaN from the loss, but not from the gradients
        healed = attempt(scene, _heal_all, backward=True)
        if healed is not None and not healed.fails:
            return _at(_first_sufficient(first, healed), first)
        if weights := [s for s in first.sightings if _spoiled_weights(scene, s)]:
            return _at(weights[0], first)
    names = first.spoiled_gradients
    origin = Origin("gradient", _nearest_to_loss(first, names), others=names)
    if first.gradient_sightings:
        origin.sighting = first.gradient_sightings[0]
        origin.born_in = first.takers.get(origin.sighting.site)
    return _with_rows(origin, _guilty_rows(origin.sighting, first), scene.batch_size)


def _heal_all(sighting: Sighting) -> np.ndarray:
    return np.concatenate([sighting.nan, sighting.infinite])


def _heal_own(sources: dict[Site, Sighting], spared: Site, sighting: Sighting) -> np.ndarray | None:
    """Heal what the other sources make by themselves, and nothing that has spread to them."""
    own = sources.get(sighting.site)
    if own is None or sighting.site == spared or sighting.inherited:
        return None
    nan = np.intersect1d(own.nan, sighting.nan, assume_unique=True)
    return np.append(nan, np.intersect1d(own.infinite, sighting.infinite, assume_unique=True))


def _first_sufficient(first: Trial, healed: Trial) -> Sighting:
    real = {sighting.site: sighting for sighting in first.sightings}
    sources = {sighting.site: sighting for sighting in healed.sightings}
    candidates = [site for site in sources if site in real] or list(real)
    for site in candidates[:-1][:_MOST_SOURCES]:
        trial = attempt(first.scene, functools.partial(_heal_own, sources, site), first.backward)
        if trial is None or trial.fails:
            return real[site]
    return real[candidates[-1]]


def _at(sighting: Sighting, first: Trial) -> Origin:
    scene, side = first.scene, sighting.site.side
    rows = sighting.rows(scene.batch_size)
    if side in ("input", "label"):
        rows = _guilty_rows(None, first) if rows is None else rows
        return Origin(side, sighting.owner, rows, sighting=sighting)
    if weights := _spoiled_weights(scene, sighting):
        named = layers.named_parameters(scene.network)
        others = [name for name, parameter in named.items() if is_spoiled(parameter)]
        origin = Origin("weight", weights[0], sighting=sighting, others=others)
        return _with_rows(origin, rows or [], scene.batch_size)
    origin = Origin("layer", sighting.owner, sighting=sighting)
    return _with_rows(origin, _guilty_rows(sighting, first), scene.batch_size)


def _with_rows(origin: Origin, rows: list[int], batch_size: int) -> Origin:
    origin.every_row = len(rows) == batch_size > 1
    origin.rows = [] if origin.every_row else rows
    return origin


def _spoiled_weights(scene: Scene, sighting: Sighting) -> list[str]:
    if sighting.site.side in ("input", "label"):
        return []
    layer = layers.named_layers(scene.network)[sighting.owner]
    # A layer that called none of its sublayers, as an LSTM, has used their weights itself.
    whole = sighting.site.side == "out" and sighting.after is None
    used = {id(p) for p in (layer.parameters() if whole else rerun.own_parameters(layer))}
    named = layers.named_parameters(scene.network)
    return [name for name, p in named.items() if id(p) in used and is_spoiled(p)]


def _nearest_to_loss(first: Trial, names: list[str]) -> str | None:
    """A NaN flows backwards to all earlier parameters, so the last one to be used is its own."""
    order = {layer: n for n, layer in enumerate(first.entered)}

    def place(name: str) -> int:
        while name and name not in order:
            name = name.rpartition(".")[0]
        return order.get(name, -1)

    return max(names, key=place, default=None)


def _guilty_rows(sighting: Sighting | None, first: Trial) -> list[int]:
    """Read off the tensor if it shows them; else found by halving, as when BatchNorm mixes rows."""
    scene = first.scene
    everything = list(range(scene.batch_size))
    rows = None if sighting is None else sighting.rows(scene.batch_size)
    if len(everything) < 2 or (rows is not None and rows != everything):
        return everything if rows is None else rows

    def fails(subset: list[int]) -> bool:
        trial = attempt(scene.of_rows(subset), backward=first.backward)
        return trial is not None and trial.fails

    if all(fails([row]) for row in everything[:: max(len(everything) // 4, 1)]):
        return everything
    guilty, suspects, passes = [], [everything], 0
    while suspects and passes < _MOST_ROW_PASSES:
        subset = suspects.pop()
        if len(subset) == 1:
            guilty += subset
        else:
            halves = subset[len(subset) // 2 :], subset[: len(subset) // 2]
            suspects += filter(fails, halves)
            passes += 2
    return guilty


def _rows_with_bad_loss(first: Trial) -> list[int]:
    scene, rows = first.scene, []

    def one_row(row: int, tensor: Any) -> Any:
        return tensor[row : row + 1] if list(tensor.shape[:1]) == [scene.batch_size] else tensor

    given = [*as_list(first.outputs[-1]), *scene.labels]
    with contextlib.suppress(Exception), rerun.unobserved(scene.network), paddle.no_grad():
        for row in range(scene.batch_size):
            if is_spoiled(scene.loss(*mapped(given, functools.partial(one_row, row)))):
                rows.append(row)
        return rows
    return _guilty_rows(None, first)  # the loss takes whole batches only


def _outside_the_network(first: Trial) -> Origin:
    """A plain loop's outputs were finite, which leaves its labels and its loss."""
    scene = first.scene
    if is_spoiled(scene.labels):
        bare = Scene(scene.network, scene.calls, scene.labels, _no_loss, scene.batch_size)
        sightings = Trial(bare).run().sightings
        label = next(sighting for sighting in sightings if sighting.site.side == "label")
        return Origin("label", "", label.rows(scene.batch_size) or [], sighting=label)
    return Origin("loss")


def _no_loss(*given: Any) -> Any:
    return paddle.zeros([])
