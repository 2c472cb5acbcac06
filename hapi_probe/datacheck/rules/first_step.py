"""Samples that were read ahead, and that do not fit what the first real step showed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from paddle.nn import Layer

from hapi_probe.bridge.fields_in_use import FieldUses, Need
from hapi_probe.datacheck.explain import messages
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.fields import Kind
from hapi_probe.datacheck.problem import Problem
from hapi_probe.datacheck.read_ahead import ReadAhead


class Shown(NamedTuple):
    """A split's batches that were read ahead, and what a step did with the same fields."""

    explainer: ReadErrorExplainer
    batches: list[ReadAhead]
    network: Layer
    uses: FieldUses
    is_certain: bool  # the loop is hapi's, which gives every batch to the model as it is


def unfit_samples(shown: Shown) -> Iterator[Problem]:
    def about(key: Any, what: str, **details: Any) -> Problem:
        details["fatal"] = shown.is_certain
        return (
            Problem(what, **details) if key is None else shown.explainer.about(key, what, **details)
        )

    for batch in shown.batches:
        for path, taken in shown.uses.ranges.items():
            values = batch.extremes.get(path, np.empty((0, 1)))
            for row, column in np.argwhere(taken.outside(values)).tolist():
                what, fix = messages.out_of_range(
                    shown.network, taken.size, taken.table, values[row, column]
                )
                yield about(batch.keys[row], what, lines=[fix], path=path, cause=f"range {path}")
        for path, need in shown.uses.needs.items() if shown.is_certain else ():
            if path in batch.kinds and (fix := _fix_for(batch.kinds[path], need)):
                what = f"is {batch.kinds[path]}, which the model cannot take."
                lines = [f"It goes straight to {messages.named(shown.network, need.layer)}.", fix]
                key = batch.keys[batch.odd_rows.get(path, 0)]
                yield about(key, what, lines=lines, path=path, cause=f"kind {path}")


def _fix_for(kind: Kind, need: Need) -> str:
    """Return the fix, or nothing if the layer takes such rows."""
    both = {kind.dtype, need.dtype}
    # Ids may have either width, and AMP casts between the narrow floats.
    is_alike = (
        len(both) == 1
        or both <= {"int32", "int64"}
        or both <= {"float16", "float32", "uint16", "bfloat16"}
    )
    if need.dtype is not None and not is_alike:
        return f"Fix: make it {need.dtype}, as in the batch that the model took."
    if need.rank is not None and len(kind.shape or ()) != need.rank - 1:
        return f"Fix: give each sample {need.rank - 1} axes, as in the batch that the model took."
    return ""
