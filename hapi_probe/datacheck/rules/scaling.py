"""How large the inputs are, and the rules that judge their scaling."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from paddle.vision.transforms import Normalize

from hapi_probe.bridge.nested import Path
from hapi_probe.datacheck import datasets
from hapi_probe.datacheck.batch import Batch
from hapi_probe.datacheck.problem import Problem

_ROWS_KEPT = 512
_VALUES_KEPT = 1 << 16
_FEWEST_ROWS = 4


@dataclasses.dataclass
class Scale:
    """The size of one floating-point input: its rows' statistics, and values of each channel."""

    shape: tuple[int, ...]
    rows: np.ndarray  # the minimum, maximum, mean and deviation of each
    channels: np.ndarray

    def median(self, column: int) -> float:
        return float(np.median(self.rows[:, column]))

    @property
    def peaks(self) -> np.ndarray:
        return np.abs(self.rows[:, :2]).max(1)

    @property
    def is_image(self) -> bool:
        return _channel_axis(self.shape) is not None

    @property
    def span(self) -> str:
        return f"from {self.rows[:, 0].min():.4g} to {self.rows[:, 1].max():.4g}"


@dataclasses.dataclass
class Scales:
    """The sizes of one split's inputs, and the means and deviations of its Normalize steps."""

    normalize: list[tuple[Any, Any]] | None = None
    fields: dict[Path, Scale] = dataclasses.field(default_factory=dict)

    def add(self, batch: Batch) -> None:
        for position, value in batch.arrays("f"):
            path = batch.paths[position]
            known = self.fields.get(path)
            enough = known is not None and len(known.rows) >= _ROWS_KEPT
            if position >= batch.inputs or enough or not batch.has_rows(value) or not value.size:
                continue
            flat = value.reshape(len(value), -1)
            with np.errstate(all="ignore"):
                rows = np.stack([flat.min(1), flat.max(1), flat.mean(1), flat.std(1)], 1)
            rows = rows[np.isfinite(rows).all(1)]
            if known is None:
                self.fields[path] = Scale(value.shape[1:], rows, _channels(value))
            else:
                known.rows = np.concatenate([known.rows, rows])

    def judged(self) -> Iterator[tuple[Path, Scale]]:
        return ((p, s) for p, s in self.fields.items() if len(s.rows) >= _FEWEST_ROWS)


def normalization(dataset: Any) -> list[tuple[Any, Any]] | None:
    return _normalization(datasets.steps_of(datasets.transform_of(dataset)))


def spoils(images: np.ndarray, steps: list[Any]) -> bool:
    """Return True if these results of a transform are no images any more, or are scaled wrongly."""
    scales = Scales(_normalization(steps))
    scales.add(Batch([images], [(0,)], 1))
    is_mangled = images.ndim == 4 and min(images.shape[1], images.shape[3]) > 4
    return is_mangled or any(scaled_twice(scales)) or any(unscaled_pixels(scales))


def _normalization(steps: list[Any]) -> list[tuple[Any, Any]] | None:
    if not steps:
        return None
    found = (step for step in steps if isinstance(step, Normalize))
    return [(np.ravel(step.mean).tolist(), np.ravel(step.std).tolist()) for step in found]


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) == 3:
        for axis, sides in ((0, shape[1:]), (2, shape[:2])):
            if shape[axis] in (1, 3, 4) and min(sides) >= 6:
                return axis
    return None


def _channels(value: np.ndarray) -> np.ndarray:
    axis = _channel_axis(value.shape[1:])
    value = value[: max(1, 4 * _VALUES_KEPT // value[0].size)]
    flat = value.reshape(1, -1) if axis is None else np.moveaxis(value, axis + 1, 0)
    flat = flat.reshape(len(flat), -1)
    return flat[:, :: flat.shape[1] // _VALUES_KEPT + 1].astype("float64")


def scaled_twice(scales: Scales) -> Iterator[Problem]:
    for path, scale in scales.judged():
        if _scaled_twice(scale):
            lines = [
                "ToTensor already divides 8-bit pixels by 255.",
                "Fix: scale once; after ToTensor, Normalize takes a mean and std between 0 and 1.",
            ]
            what = f"only runs {scale.span}: its pixels look scaled twice."
            yield Problem(what, lines, path=path)


def unscaled_pixels(scales: Scales) -> Iterator[Problem]:
    for path, scale in scales.judged():
        if _normalized_unscaled(scale, scales.normalize):
            lines = [
                "Its Normalize is meant for pixels from 0 to 1, and was given pixels up to 255.",
                'Fix: divide by 255 first, as in x.astype("float32") / 255; ToTensor does so only '
                "for uint8.",
            ]
            yield Problem(f"runs {scale.span}.", lines, path=path)


def _scaled_twice(scale: Scale) -> bool:
    """Scaling twice leaves each channel about 1/255 of the usual range, at a telling position."""
    values = scale.channels
    if np.prod(scale.shape) < 36 or not np.isfinite(values).all():
        return False
    spread = np.ptp(values, axis=1).max()
    low, high = scale.rows[:, 0].min(), scale.rows[:, 1].max()
    if not 0.001 < spread < 0.025:
        return False
    levels = np.diff(np.unique(values[0].astype("float32")))
    if len(levels) < 8:  # a dark picture, or a mask
        return False
    eight_bit = len(levels) <= 255 and spread / levels.min() < 300 < values.shape[1]
    divided_twice = low >= 0 and 0.4 < 255 * high < 1.001
    divided_late = eight_bit and scale.is_image and max(-low, high) < 3 / 255
    normalized_late = high < -0.3 and low > -3
    steady = values.mean(1).max() + 2 * spread >= high  # later batches lie in the same range
    telling = divided_twice or divided_late or normalized_late
    return bool((scale.is_image or eight_bit) and steady and telling)


def _normalized_unscaled(scale: Scale, normalize: list[tuple[Any, Any]] | None) -> bool:
    if not normalize or not scale.is_image:
        return False
    mean, std = normalize[-1]
    for_unit_range = all(0 < value < 1 for value in (*mean, *std))
    return for_unit_range and scale.median(1) * min(std) > 50


class TwoSplits(NamedTuple):
    """The scales of the training data and of another split."""

    train: Scales
    other: Scales
    split: str


def eval_scale(splits: TwoSplits) -> Iterator[Problem]:
    train, other, split = splits
    trained = dict(train.judged())
    for path, scale in other.judged():
        usual = trained.get(path)
        if usual is None:
            continue
        normalized_unlike = None not in (train.normalize, other.normalize) and (
            train.normalize != other.normalize
        )
        if _far_apart(usual, scale) or (normalized_unlike and _shifted(usual, scale)):
            what = f"runs {scale.span}, but in the train data it runs {usual.span}."
            lines = [f"Fix: scale and normalize the {split} data exactly as the train data."]
            yield Problem(what, lines, path=path)


def _far_apart(one: Scale, other: Scale) -> bool:
    for small, large in ((one, other), (other, one)):
        peak = np.quantile(small.peaks, 0.9)
        if peak > 0 and np.quantile(large.peaks, 0.1) > 5 * peak:
            return True
        if peak > 0 and np.median(large.peaks) > 20 * peak:
            return True
        # Images from 0 to 1 on one side, and centred on the other.
        unit = small.rows[:, 0].min() >= 0 and small.rows[:, 1].max() <= 1
        centred = np.quantile(large.rows[:, 0], 0.75) < -0.35
        if unit and centred and small.is_image and large.median(3) > 1.7 * small.median(3):
            return True
    return False


def _shifted(one: Scale, other: Scale) -> bool:
    low, high = sorted((one.median(3), other.median(3)))
    return high > 1.5 * low or abs(one.median(2) - other.median(2)) > high
