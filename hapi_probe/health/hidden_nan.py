"""A NaN that ReLU turns into 0 before it reaches the loss or a gradient."""

from __future__ import annotations

import re

from hapi_probe.health.base import named
from hapi_probe.record import NON_FINITE, Entry, Finding, StepRecord, Summary

# Another kind of layer may be a mask, whose -inf is meant for the ReLU.
_HAS_WEIGHTS = re.compile("Conv|Linear|Norm")


def hidden_nan(record: StepRecord) -> Finding | None:
    """The first outputs in a row that are not finite, if a ReLU ends them."""
    spoilt: list[tuple[Entry, Summary]] = []
    for entry in record.entries:
        if entry.kind != "outputs" or entry.digest is None:
            continue
        if (summary := entry.digest.summary).nonfinite:
            spoilt.append((entry, summary))
        elif spoilt:
            has_weights = any(_HAS_WEIGHTS.search(each.layer_class) for each, _ in spoilt)
            if has_weights and entry.layer_class == "ReLU" and entry.shape == spoilt[-1][0].shape:
                return _finding(*spoilt[0], entry, record.step)
            spoilt = []
    return None


def _finding(first: Entry, summary: Summary, relu: Entry, step: int) -> Finding:
    message = (
        f"A ReLU hides non-finite values from the loss at train step {step}.\n"
        f"  The output of layer {named(first)} has {summary.nonfinite:,.0f} of them in a tensor of "
        f"shape {list(first.shape)}. That of {named(relu)} has none, since it makes 0 of a NaN.\n"
        f"  Fix: look for a NaN in the input, weights and running statistics of {named(first)}. A "
        "checkpoint may have brought it."
    )
    return Finding(NON_FINITE, message, first.name, step)
