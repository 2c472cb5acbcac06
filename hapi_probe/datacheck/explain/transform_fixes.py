"""Fixes for a sample that cannot be read or batched. Each is tried before it is offered."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from paddle.vision import transforms

from hapi_probe.bridge import nested
from hapi_probe.bridge.loader.source import Source
from hapi_probe.bridge.nested import Path
from hapi_probe.datacheck import datasets
from hapi_probe.datacheck.datasets import Transform
from hapi_probe.datacheck.fields import Kind, is_image, kind_of, value_at
from hapi_probe.errors import best_effort

Change = tuple[str, list[Transform]]


def to_rgb(image: Any) -> Any:
    return image.convert("RGB") if is_image(image) else image


def to_gray(image: Any) -> Any:
    return image.convert("L") if is_image(image) else image


class TransformFixes:
    """Tries other transforms on one sample. `peer` is a good sample that it must batch with."""

    def __init__(self, source: Source, key: Any, train: Source | None, peer: Any = None) -> None:
        self.source, self.key, self.peer = source, key, peer
        self.base = datasets.unwrap_dataset(source.dataset, key)[0]
        self.transform = datasets.transform_of(source.dataset, key)
        self.steps = datasets.steps_of(self.transform)
        self.trains_with = None if train is None else datasets.transform_of(train.dataset)

    def context(self, split: str) -> list[str]:
        if datasets.transform_slot(self.base) is None:
            return []
        has = "has no transform"
        if self.transform is not None:
            has = f"uses {datasets.name_of(self.transform)}"
        return [f"The {split} dataset ({type(self.base).__name__}) {has}."]

    def result(self, steps: list[Transform], path: Path | None) -> Kind | None:
        """What the field becomes under these steps, if the sample can then be batched."""
        if self.source.stream or datasets.transform_slot(self.base) is None:
            return None
        with best_effort("trying another transform", expected=True):
            sample = datasets.read_with(self.source.dataset, self.key, steps)
            self.source.collate([sample, sample if self.peer is None else self.peer])
            return kind_of(nested.fields(sample)[0][1] if path is None else value_at(sample, path))
        return None

    def first_that_works(self, changes: Iterator[Change], path: Path | None = None) -> list[str]:
        for advice, steps in changes:
            if (kind := self.result(steps, path)) is not None:
                return [f"Fix: {advice}; with that, this sample becomes {kind}."]
        return []

    def training_transform(self, split: str, path: Path | None) -> list[str]:
        if self.trains_with is None or self.trains_with is self.transform:
            return []
        kind = self.result(datasets.steps_of(self.trains_with), path)
        if kind is None:
            return []
        name = datasets.name_of(self.trains_with)
        less = ", less its random steps" if "Random" in name else ""
        return [
            f"The train dataset uses {name}; with it, this sample becomes {kind}.",
            f"Fix: pass the same transform to the {split} dataset{less}.",
        ]

    def for_failed_step(self, step: Transform) -> Iterator[Change]:
        steps, name = self.steps, datasets.name_of(step)
        if step not in steps:
            return
        at = steps.index(step)
        rest = steps[:at] + steps[at + 1 :]
        yield from self._mode_changes()
        for to in sorted(set(range(len(steps))) - {at}, key=lambda to: abs(to - at)):
            where = f"{'after' if to > at else 'before'} {datasets.name_of(steps[to])}"
            yield f"move {name} {where}", [*rest[:to], step, *rest[to:]]
        yield f"put ToTensor() before {name}", [*steps[:at], transforms.ToTensor(), *steps[at:]]

    def for_unbatchable(self) -> Iterator[Change]:
        for at, step in enumerate(self.steps):
            if isinstance(step, type):
                with contextlib.suppress(TypeError):
                    steps = [*self.steps[:at], step(), *self.steps[at + 1 :]]
                    yield f"write {step.__name__}(), with its parentheses", steps
        advice = "end the transform with ToTensor()"
        if not self.steps:
            advice = "pass transform=paddle.vision.transforms.ToTensor()"
        yield advice, [*self.steps, transforms.ToTensor()]

    def for_shape(self, usual: Kind) -> Iterator[Change]:
        yield from self._mode_changes()
        shape = usual.shape or ()
        for size in dict.fromkeys([shape[-2:], shape[:2]] if len(shape) > 1 else []):
            resize = transforms.Resize(size)
            for at, step in enumerate(self.steps):
                if isinstance(step, transforms.Resize):
                    advice = f"write Resize({size}), as a single number keeps the aspect ratio"
                    yield advice, [*self.steps[:at], resize, *self.steps[at + 1 :]]
            for at in range(len(self.steps) + 1):
                advice = f"add Resize({size}) as step {at + 1} of the transform"
                yield advice, [*self.steps[:at], resize, *self.steps[at:]]

    def _mode_changes(self) -> Iterator[Change]:
        if self.peer is None and not self._other_samples_read():
            return
        for mode, convert in (("RGB", to_rgb), ("L", to_gray)):
            for at in range(min(len(self.steps), 1) + 1):
                steps = [*self.steps[:at], convert, *self.steps[at:]]
                yield f'call .convert("{mode}") on each image as it is opened', steps

    def _other_samples_read(self) -> bool:
        for key in {0, 1, 2} - {self.key}:
            with best_effort("reading another sample", expected=True):
                datasets.read_with(self.source.dataset, key, self.steps)
                return True
        return False


def conversion(source: Source, value: Any, peer: Any = None) -> list[str]:
    """Advice on a field's value, if some conversion lets it be batched."""
    for advice, convert in _conversions(value, peer):
        with best_effort("trying a conversion", expected=True):
            changed = convert(value)
            source.collate([[changed], [changed if peer is None else peer]])
            return [f"Fix: return {advice} from the dataset; it is then {kind_of(changed)}."]
    return []


def _conversions(value: Any, peer: Any) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    if is_image(value):
        yield "paddle.vision.transforms.ToTensor()(image)", transforms.ToTensor()
    elif hasattr(value, "toarray"):
        yield "value.toarray()", lambda v: v.toarray()
    elif value is not None:
        dtype = None if peer is None else kind_of(peer).dtype
        whole = getattr(getattr(value, "dtype", None), "kind", "") in ("i", "u", "b")
        name = dtype or ("int64" if whole or isinstance(value, str) else "float32")
        yield f'np.asarray(value, "{name}")', lambda v: np.asarray(v, name)
        shape = None if peer is None else kind_of(peer).shape
        if shape is not None and len(shape) != len(kind_of(value).shape or ()):
            yield f"np.reshape(value, {list(shape)})", lambda v: np.reshape(v, shape)
