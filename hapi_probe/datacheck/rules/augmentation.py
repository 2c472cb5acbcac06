"""Random augmentation that draws the same numbers in each worker, or in each epoch."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hapi_probe.datacheck import datasets
from hapi_probe.datacheck.problem import Problem
from hapi_probe.datacheck.rules.splits import SplitSamples

_FEWEST_SAMPLES = 32


@dataclass
class Draws:
    """For each pass and worker, where the generators stood that its first batch drew from."""

    samples: SplitSamples
    in_trial: set[str]  # the generators that the trial's first batch drew from
    starts: dict[tuple[int, int], dict[str, int]] = field(default_factory=dict)
    is_repeated_by_workers: bool = False  # that has a warning of its own


def augmentation_repeats(draws: Draws) -> Iterator[Problem]:
    places = collections.defaultdict(list)
    for place, states in draws.starts.items():
        for start in states.items():
            places[start].append(place)
    for (name, _), found in places.items() if not draws.is_repeated_by_workers else ():
        passes, workers = (set(each) for each in zip(*found, strict=True))
        if len(found) > 1:
            where = ["each worker"] * (len(workers) > 1) + ["each epoch"] * (len(passes) > 1)
            lines = [
                f"Reading draws from {name}, which starts from the same state every time.",
                "Fix: leave the seeding of workers to Paddle, or seed that generator in "
                "worker_init_fn with paddle.io.get_worker_info().seed + the worker's id.",
            ]
            yield Problem(f"repeats its random augmentation in {' and '.join(where)}.", lines)
            return
    repeats = draws.samples.repeats()
    if len(repeats) >= _FEWEST_SAMPLES and all(repeats):
        dataset = draws.samples.source.dataset
        steps = filter(_always_varies, datasets.all_transforms(dataset))
        signs = [f"It has {datasets.name_of(step)}" for step in steps]
        # A dataset that stores nothing makes its samples from the seed, and may well repeat them.
        if any(
            np.size(entry) > 1
            for entry in datasets.stored(dataset, 0)
            if isinstance(entry, np.ndarray)
        ):
            signs += [f"Reading draws from {name}" for name in sorted(draws.in_trial)]
        if signs:
            lines = [
                f"{signs[0]}, yet {len(repeats)} samples were the same in two epochs.",
                "Fix: set no seed in __getitem__ or at the start of an epoch, and cache samples "
                "only before they are augmented.",
            ]
            yield Problem("repeats its random augmentation in each epoch.", lines)


def _always_varies(step: Any) -> bool:
    """Whether Paddle's transform would change some of a few dozen images, were it free to."""
    kind = type(step).__name__ if type(step).__module__.startswith("paddle.") else ""
    if kind in ("RandomHorizontalFlip", "RandomVerticalFlip", "RandomErasing"):
        return 0.25 <= step.prob <= 0.75
    if kind == "RandomRotation":
        return step.degrees[0] != step.degrees[1]
    return kind == "RandomResizedCrop" or (kind == "RandomCrop" and bool(step.padding))
