"""Make one step of several that proved to be parts of it, or several steps of one."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from hapi_probe.common.globs import split_series
from hapi_probe.record import FINGERPRINTS, WEIGHT_KINDS, Entry, is_learning_rate
from hapi_probe.step import Call, Step

_OF_STEPS = (*WEIGHT_KINDS, FINGERPRINTS)  # the kinds of entries that no call gives


def join(earlier: Sequence[Step], last: Step, *, is_scored: bool) -> None:
    """Make `last`, which has any backward pass, stand for the `earlier` steps too. All have ended.

    It gets the batch of the first, as a step with several calls has. It gets the samples of the
    first too, unless it `is_scored`: its own figures were computed from the outputs of all.
    """
    first, parts = earlier[0], [*earlier, last]
    last.batch_size, last.batches, last.data = first.batch_size, first.batches, first.data
    last.recorded = first.recorded
    if is_scored:
        last.place = first.place
    else:
        last.samples, last.hits = first.samples, None
    last.entries = _entries(parts) if first.recorded else []
    last.rules = last.rules or first.rules
    # A figure that several parts have is of none of them as a whole.
    counts = collections.Counter(name for part in parts for name in part.metrics)
    own = {n: v for n, v in last.metrics.items() if n.startswith("loss") or is_learning_rate(n)}
    last.metrics = {n: v for part in parts for n, v in part.metrics.items() if counts[n] == 1} | own


def _entries(parts: Sequence[Step]) -> list[Entry]:
    """Return the entries of `parts`, with each layer's calls numbered through all of them."""
    found: dict[tuple[str, str], Entry] = {}
    calls: dict[str, int] = {}
    is_whole = all(part.recorded for part in parts)
    for part in parts:
        before = dict(calls)
        for entry in part.entries:
            if entry.kind not in _OF_STEPS:
                if not (is_whole or part is parts[0]):
                    continue  # the number of this call is not known
                layer, call, rest = split_series(entry.name)
                number = before.get(layer, 0) + int(call[1:] or 1)
                calls[layer] = max(number, calls.get(layer, 0))
                entry.name = layer + f"#{number}" * (number > 1) + rest
                entry.first_sample = entry.first_sample if part is parts[0] else -1
            found.setdefault((entry.name, entry.kind), entry)
    return list(found.values())


def split(whole: Step, parts: Mapping[Step, Sequence[Call]]) -> None:
    """Move the entries of some calls from a step that has ended, to the `parts` that own them."""
    owners = {id(call): step for step, calls in parts.items() for call in calls}
    entries, whole.entries = whole.entries, []
    for entry in entries:
        owners.get(entry.call, whole).entries.append(entry)
    for step in (whole, *parts) if parts else ():
        step.recorded = whole.recorded
        numbers: dict[str, list[str]] = collections.defaultdict(list)  # each layer's, so far
        own = [(one, *split_series(one.name)) for one in step.entries if one.kind not in _OF_STEPS]
        for entry, layer, call, rest in sorted(own, key=lambda each: int(each[2][1:] or 1)):
            numbers[layer] += [call] * (call not in numbers[layer][-1:])
            entry.name = layer + f"#{len(numbers[layer])}" * (len(numbers[layer]) > 1) + rest
