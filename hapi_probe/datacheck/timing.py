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

from hapi_probe.bridge.loader.source import Source, become_worker, on_the_cpu
from hapi_probe.bridge.state import untouched
from hapi_probe.datacheck import datasets, plan
from hapi_probe.sandbox import isolation, process
from hapi_probe.sandbox.process import ChildFailed, ForkedGenerator, Heartbeat

_SAMPLES = 16
_SECONDS = 0.3


def slowest_transform(source: Source) -> tuple[str, float] | None:
    """The name of the slowest step and its seconds per sample; None if it cannot be tried."""
    if source.yields_batches or isolation.find_live_resource(source) is not None:
        return None
    fork = process.can_fork() and not isolation.holds_device_tensors(source)
    with contextlib.suppress(ChildFailed, isolation.CannotIsolate), untouched():
        source = source if fork else isolation.copied(source)
        with ForkedGenerator(
            lambda heartbeat: _measure(source, fork, heartbeat), 5, fork=fork
        ) as child:
            return next(child, None)
    return None


@dataclasses.dataclass
class _Timed:
    step: Any
    spent: dict[str, float]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = self.step(*args, **kwargs)
        self.spent[datasets.name_of(self.step).removesuffix("(...)")] += time.perf_counter() - began
        return result


def _time_steps(dataset: Any, spent: dict[str, float], depth: int = 0) -> None:
    """Wrap the transforms of this copy of a dataset, and of the datasets inside it."""

    def timed(step: Any) -> Any:
        if isinstance(step, Compose):
            return Compose([timed(part) for part in step.transforms])
        return step if isinstance(step, _Timed) else _Timed(step, spent)

    held = datasets.attributes(dataset)
    for name, value in list(held.items()):
        if callable(value) and ("transform" in name or name == datasets.transform_slot(dataset)):
            held[name] = timed(value)
    if depth < 8:
        for inner in [held.get("dataset"), *held.get("datasets", ())]:
            if inner is not None:
                _time_steps(inner, spent, depth + 1)


def _measure(source: Source, forked: bool, heartbeat: Heartbeat) -> Generator[Any, None, None]:
    if forked:
        isolation.protect(source)
    spent: dict[str, float] = collections.defaultdict(float)
    _time_steps(source.dataset, spent)
    with on_the_cpu() if forked else contextlib.nullcontext():
        keys = [] if source.stream else next(plan.batches(source, True, None), [])
        if source.workers:
            become_worker(source, 0)
        reads = iter(source.dataset) if source.stream else (source.dataset[key] for key in keys)
        if source.stream or len(keys) > 1:  # the first read pays for imports and open files
            next(reads, None)
            spent.clear()
        size = min(_SAMPLES, getattr(source.sampler, "batch_size", None) or _SAMPLES)
        samples, began = [], time.perf_counter()
        for sample in itertools.islice(reads, size if source.batched else 1):
            heartbeat.beat()
            samples.append(sample)
            if time.perf_counter() - began > _SECONDS:
                break
        own = time.perf_counter() - began - sum(spent.values())
        method = "__iter__" if source.stream else "__getitem__"
        spent[f"{datasets.dataset_name(source.dataset)}.{method}"] = own
        began = time.perf_counter()
        with contextlib.suppress(Exception):
            source.collate(list(samples))
        name = (
            "default_collate_fn"
            if source.collate_fn is None
            else datasets.name_of(source.collate_fn)
        )
        spent[name] = time.perf_counter() - began
    if samples:
        name = max(spent, key=spent.__getitem__)
        yield name, spent[name] / len(samples)
