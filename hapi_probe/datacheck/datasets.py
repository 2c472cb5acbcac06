"""Where a sample comes from: the dataset beneath the wrappers, its file and its transform."""

from __future__ import annotations

import bisect
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from paddle.io import ConcatDataset, Subset
from paddle.vision.transforms import BaseTransform, Compose

from hapi_probe.bridge.nested import as_list
from hapi_probe.errors import best_effort

Transform = Callable[[Any], Any]


def unwrap_dataset(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset that really reads this sample, and the sample's index there."""
    with contextlib.suppress(LookupError, TypeError):
        while True:
            reads = getattr(type(dataset), "__getitem__", None)
            if reads is Subset.__getitem__:
                dataset, index = dataset.dataset, dataset.indices[index]
            elif reads is ConcatDataset.__getitem__:
                part = bisect.bisect_right(dataset.cumulative_sizes, index)
                before = dataset.cumulative_sizes[part - 1] if part else 0
                dataset, index = dataset.datasets[part], index - before
            else:
                break
    return dataset, index


def attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def stored(dataset: Any, index: Any) -> Iterator[Any]:
    """This sample's entry in each of the dataset's lists, arrays and tables of its own length."""
    dataset, index = unwrap_dataset(dataset, index)
    for value in list(attributes(dataset).values()):
        with best_effort("looking into a dataset's attribute", expected=True):
            if hasattr(value, "iloc") and len(value) == len(dataset):
                yield np.asarray(value.iloc[index]).tolist()
            elif _is_table(value) and len(value) == len(dataset):
                yield value[index]


def _is_table(value: Any) -> bool:
    return isinstance(value, (list, tuple, np.ndarray)) or hasattr(value, "stop_gradient")


def transform_slot(dataset: Any) -> str | None:
    """The name of the attribute that holds the dataset's transform, which may be None."""
    held = attributes(dataset)
    for name in ("transform", "transforms"):
        if name in held and (held[name] is None or callable(held[name])):
            return name
    return next((k for k, v in held.items() if isinstance(v, (Compose, BaseTransform))), None)


def transform_of(dataset: Any, index: Any = 0) -> Any:
    dataset, _ = unwrap_dataset(dataset, index)
    slot = transform_slot(dataset)
    return None if slot is None else getattr(dataset, slot)


def steps_of(transform: Any) -> list[Transform]:
    if transform is None:
        return []
    if isinstance(transform, Compose):
        return [step for part in transform.transforms for step in steps_of(part)]
    return [transform]


def all_transforms(dataset: Any, depth: int = 8) -> list[Transform]:
    """Each step of each transform that the dataset, its class, or a dataset inside it holds."""
    held = {k: v for kind in type(dataset).__mro__[::-1] for k, v in vars(kind).items()}
    held |= attributes(dataset)
    is_transform = (Compose, BaseTransform)
    found = [
        v
        for k, v in held.items()
        if isinstance(v, is_transform) or ("transform" in k and callable(v))
    ]
    inner = [held.get("dataset"), *as_list(held.get("datasets"))] if depth else []
    steps = [step for transform in found for step in steps_of(transform)]
    return steps + [
        step for one in inner if one is not None for step in all_transforms(one, depth - 1)
    ]


def read_with(dataset: Any, index: Any, steps: Sequence[Transform]) -> Any:
    """The sample as it would be under another transform. The dataset keeps its own."""

    def transform(value: Any) -> Any:  # Compose prints each failure
        for step in steps:
            value = step(value)
        return value

    dataset, index = unwrap_dataset(dataset, index)
    twin = copy.copy(dataset)
    setattr(twin, transform_slot(dataset) or "transform", transform)
    return twin[index]


def name_of(step: Any) -> str:
    if isinstance(step, Compose):
        return f"Compose([{', '.join(map(name_of, step.transforms))}])"
    step = getattr(step, "func", step)
    return getattr(step, "__name__", None) or f"{type(step).__name__}(...)"
