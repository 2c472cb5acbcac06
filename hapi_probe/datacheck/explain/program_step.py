"""Explain a failed run of a static program by what it was fed. Nothing is run again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hapi_probe.bridge import nested, tensors
from hapi_probe.bridge.static import ir
from hapi_probe.bridge.static.index_ranges import ranges_in
from hapi_probe.datacheck.batch import keys_of
from hapi_probe.datacheck.explain.read_errors import ReadErrorExplainer
from hapi_probe.datacheck.problem import Problem
from hapi_probe.rules.facts.data import OutOfRange
from hapi_probe.step import LoadedBatch


def out_of_range(
    explainer: ReadErrorExplainer, batch: LoadedBatch, graph: ir.Graph, feed: Mapping[str, Any]
) -> Iterator[Problem]:
    """The samples with a label or an id that the program has no place for."""
    fields = [(path, tensors.as_array(value)) for path, value in nested.fields(batch.value)]
    keys = keys_of(batch)
    for name, size, ignored, is_label in ranges_in(graph):
        values = np.asarray(tensors.as_array(feed.get(name, ())))
        if values.dtype.kind not in "iu" or values.shape[:1] != (batch.size,):
            continue
        values = values.reshape(batch.size, -1)
        same = (path for path, field in fields if np.array_equal(np.ravel(field), values.ravel()))
        if (path := next(same, None)) is None:  # the loop has made it, and may have moved its rows
            continue
        table = None if is_label else f"the embedding that {name!r} feeds"
        bad = ((values < 0) | (values >= size)) & (values != ignored)
        for row in np.flatnonzero(bad.any(1)).tolist():
            where = explainer.where(None if keys is None else keys[row], path)
            yield Problem.of(OutOfRange(where, int(values[row][bad[row]][0]), size, table)).refuse()
