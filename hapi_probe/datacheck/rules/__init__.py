"""The data rules, which find data that would train without an error and teach the wrong thing.

A rule is a function from some facts to problems, and one line in `RULES`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from hapi_probe.bridge.loader.source import portable
from hapi_probe.datacheck.problem import Problem
from hapi_probe.datacheck.rules import (
    aliasing,
    augmentation,
    first_step,
    hidden_failures,
    loss,
    passes,
    scaling,
    splits,
    stalls,
)
from hapi_probe.errors import best_effort

# For each code, the class of the facts that its rule judges, and the rule. They run in order.
RULES: dict[str, tuple[type, Callable[[Any], Iterable[Problem]]]] = {
    "augmentation-repeats": (augmentation.Draws, augmentation.augmentation_repeats),
    "broadcast-target": (loss.TriedBatch, loss.broadcast_target),
    "shared-buffer": (aliasing.FirstSamples, aliasing.shared_buffer),
    "changed-by-reading": (aliasing.FirstSamples, aliasing.changed_by_reading),
    "class-maps-differ": (splits.TwoSources, splits.class_maps_differ),
    "early-end": (passes.EndedPass, passes.early_end),
    "empty-epoch": (passes.EndedPass, passes.empty_epoch),
    "eval-scale": (scaling.TwoSplits, scaling.eval_scale),
    "failed-reads-hidden": (hidden_failures.FailedReads, hidden_failures.failed_reads_hidden),
    "loader-blocks": (stalls.Stall, stalls.loader_blocks),
    "nonfinite-data": (loss.TriedBatch, loss.find_nonfinite_samples),
    "out-of-range": (first_step.Shown, first_step.unfit_samples),
    "repeated-by-workers": (aliasing.WorkerMarks, aliasing.repeated_by_workers),
    "scaled-twice": (scaling.Scales, scaling.scaled_twice),
    "splits-overlap": (splits.BothSplits, splits.splits_overlap),
    "unscaled-pixels": (scaling.Scales, scaling.unscaled_pixels),
}
WARNING_CODES = tuple(RULES)


@dataclasses.dataclass
class Rules:
    """Runs the rules. One that raises is switched off, with its error left in `off`."""

    off: dict[str, BaseException] = dataclasses.field(default_factory=dict)

    def judge(self, facts: object) -> list[Problem]:
        found = []
        for code, (kind, rule) in RULES.items():
            if isinstance(facts, kind) and code not in self.off:
                with best_effort(f"running the rule {code}") as attempt:
                    found += [
                        p if p.fatal else dataclasses.replace(p, code=code) for p in rule(facts)
                    ]
                if attempt.error is not None:
                    self.off[code] = portable(attempt.error)  # it may have to leave a fork
        return found
