"""What a dataset knows beside its samples' values, looked up without reading a sample."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle.io import ConcatDataset, Subset
from paddle.vision.transforms import Normalize

from hapi_probe.bridge.loader.source import Source
from hapi_probe.datacheck import datasets
from hapi_probe.errors import best_effort

_MOST_CLASSES = 30_000


class DatasetFacts:
    """The file names, class names and normalisation of one loader's dataset."""

    def __init__(self, source: Source | None) -> None:
        self._source = source
        self.classes: dict[int, str] = {}
        self.normalised_by: tuple[np.ndarray, np.ndarray] | None = None
        with best_effort("looking for class names", expected=True):
            self.classes = _class_names(self._dataset)
        with best_effort("looking for a Normalize", expected=True):
            steps = {id(s): s for s in datasets.all_transforms(self._dataset)}.values()
            if len(found := [step for step in steps if isinstance(step, Normalize)]) == 1:
                self.normalised_by = np.array(found[0].mean, float), np.array(found[0].std, float)

    @property
    def _dataset(self) -> Any:
        """None once the script has dropped it. A reader of the user's may have one inside."""
        if (source := self._source) is None:
            return None
        inner = datasets.attributes(source.dataset).get("dataset")
        return inner if source.yields_batches else source.dataset

    def file_of(self, index: int) -> str | None:
        with best_effort("looking for a sample's file", expected=True):
            return None if index < 0 else datasets.file_of(self._dataset, index)
        return None


def _class_names(dataset: Any) -> dict[int, str]:
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_class_names, dataset.datasets)
        return first if all(other == first for other in others) else {}
    held = {**vars(type(dataset)), **datasets.attributes(dataset)}
    if held.get("target_transform") is not None:  # it may number the classes anew
        return {}
    for attribute in ("class_to_idx", "classes", "class_names"):
        given = held.get(attribute)
        if not isinstance(given, Mapping | list | tuple | np.ndarray) or len(given) > _MOST_CLASSES:
            continue
        if isinstance(given, Mapping):
            pairs = [(v, k) if isinstance(k, str) else (k, v) for k, v in given.items()]
        else:
            pairs = list(enumerate(given))
        are_names = all(isinstance(n, numbers.Integral) and isinstance(s, str) for n, s in pairs)
        # A list that repeats a name holds each sample's class.
        if pairs and are_names and len(dict(pairs)) == len({s for _, s in pairs}) == len(pairs):
            return {int(number): str(name) for number, name in pairs}
    return {}
