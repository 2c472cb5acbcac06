"""Which step of reading takes the longest."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Generator
from typing import Any

from paddle.vision.transforms import Compose

from hapi_probe.bridge import loader_fetch
from hapi_probe.bridge.loader_fetch import Source
from hapi_probe.bridge.state import untouched
from hapi_probe.preflight import apart, isolation, origin, plan
from hapi_probe.preflight.apart import Apart, Lost, Pulse

_SAMPLES = 16
_SECONDS = 0.3


def slowest_transform(source: Source) -> tuple[str, float] | None:
    """The name of the slowest step and its seconds per sample; None if it cannot be tried."""
    if source.ready or isolation.live_part(source) is not None:
        return None
    fork = apart.can_fork() and not isolation.holds_device_tensors(source)
    with contextlib.suppress(Lost, isolation.Untriable), untouched():
        source = source if fork else isolation.copied(source)
        with Apart(lambda pulse: _measure(source, fork, pulse), 5, fork=fork) as child:
            return next(child, None)
    return None


@dataclasses.dataclass
class _Timed:
    step: Any
    spent: dict[str, float]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = self.step(*args, **kwargs)
        self.spent[origin.name_of(self.step).removesuffix("(...)")] += time.perf_counter() - began
        return result


def _time_steps(dataset: Any, spent: dict[str, float], depth: int = 0) -> None:
    """Wrap the transforms of this copy of a dataset, and of the datasets inside it."""

    def timed(step: Any) -> Any:
        if isinstance(step, Compose):
            return Compose([timed(part) for part in step.transforms])
        return step if isinstance(step, _Timed) else _Timed(step, spent)

    held = origin.attributes(dataset)
    for name, value in list(held.items()):
        if callable(value) and ("transform" in name or name == origin.transform_slot(dataset)):
            held[name] = timed(value)
    if depth < 8:
        for inner in [held.get("dataset"), *held.get("datasets", ())]:
            if inner is not None:
                _time_steps(inner, spent, depth + 1)


def _measure(source: Source, forked: bool, pulse: Pulse) -> Generator[Any, None, None]:
    if forked:
        isolation.protect(source)
    spent: dict[str, float] = collections.defaultdict(float)
    _time_steps(source.dataset, spent)
    with loader_fetch.on_the_cpu() if forked else contextlib.nullcontext():
        keys = [] if source.stream else next(plan.batches(source, True, None), [])
        if source.workers:
            loader_fetch.become_worker(source, 0)
        reads = iter(source.dataset) if source.stream else (source.dataset[key] for key in keys)
        if source.stream or len(keys) > 1:  # the first read pays for imports and open files
            next(reads, None)
            spent.clear()
        size = min(_SAMPLES, getattr(source.sampler, "batch_size", None) or _SAMPLES)
        samples, began = [], time.perf_counter()
        for sample in itertools.islice(reads, size if source.batched else 1):
            pulse.beat()
            samples.append(sample)
            if time.perf_counter() - began > _SECONDS:
                break
        own = time.perf_counter() - began - sum(spent.values())
        method = "__iter__" if source.stream else "__getitem__"
        spent[f"{origin.dataset_name(source.dataset)}.{method}"] = own
        began = time.perf_counter()
        with contextlib.suppress(Exception):
            source.collate(list(samples))
        name = (
            "default_collate_fn" if source.collate_fn is None else origin.name_of(source.collate_fn)
        )
        spent[name] = time.perf_counter() - began
    if samples:
        name = max(spent, key=spent.__getitem__)
        yield name, spent[name] / len(samples)
