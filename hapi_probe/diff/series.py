"""One series of two runs, side by side."""

from __future__ import annotations

import collections
import contextlib

import numpy as np

from hapi_probe.diff.compare import Gap, Tolerance, shape_gap, summary_gaps, tensor_gap
from hapi_probe.diff.report import Difference
from hapi_probe.errors import ShapeError
from hapi_probe.store.series import Series


class SeriesPair:
    """Compares one series of two runs, by its tensors or else by its summaries.

    `alike`: both runs have the same `reduce` and `max_rows`. `whole`: neither option is set.
    """

    def __init__(
        self, a: Series, b: Series, tolerance: Tolerance, *, whole: bool, alike: bool
    ) -> None:
        self.a, self.b = a, b
        self._tolerance, self._whole = tolerance, whole
        self.steps_a, self.steps_b = set(a.steps.tolist()), set(b.steps.tolist())
        common, in_a, in_b = np.intersect1d(a.steps, b.steps, return_indices=True)
        self._rows = {step: row for row, step in enumerate(common.tolist())}
        self._begin_together = len(common) > 0 and in_a[0] == in_b[0] == 0
        self._summary_a = {name: column[in_a] for name, column in a.summary.items()}
        self._summary_b = {name: column[in_b] for name, column in b.summary.items()}
        self._gaps = summary_gaps(self._summary_a, self._summary_b, tolerance)
        self._apart = np.any([absolute for absolute, _ in self._gaps.values()], axis=0)
        kept = np.intersect1d(a.tensor_steps, b.tensor_steps)
        self._tensor_steps = set(kept.tolist()) if alike else set()

    def at(self, step: int, counts: collections.Counter[str]) -> Difference | None:
        """How the series differs at a step that both runs recorded; `counts` tallies the work."""
        if (step in self.steps_a) != (step in self.steps_b):
            lacking = "second" if step in self.steps_a else "first"
            return self._difference(step, Gap(f"the {lacking} run has none"), "values")
        if step not in self._rows:
            return None
        if step in self._tensor_steps:
            with contextlib.suppress(ShapeError):  # the ranks' tensors cannot be joined
                gap = tensor_gap(self.a.at(step), self.b.at(step), self._tolerance)
                counts["tensors"] += 1
                if gap or self._whole:
                    return self._difference(step, gap, "tensors")
        counts["summaries"] += 1
        return self._difference(step, self._summary_gap(self._rows[step]), "summaries")

    def _summary_gap(self, row: int) -> Gap | None:
        # A summary has no shape; a series has that of its first tensor, on one rank.
        if row == 0 and self._begin_together and self.a.shape[1:] != self.b.shape[1:]:
            return shape_gap(self.a.shape, self.b.shape)
        if not self._apart[row]:
            return None
        apart = [name for name, (absolute, _) in self._gaps.items() if absolute[row]]
        sized = [name for name in apart if name not in ("count", "nonfinite", "zero_share")]
        largest = max(sized, key=lambda name: self._gaps[name][0][row], default=apart[0])
        shown = [
            f"{name} {self._summary_a[name][row]:.9g} against {self._summary_b[name][row]:.9g}"
            for name in dict.fromkeys([apart[0], largest])
        ]
        absolute, relative = (float(distance[row]) for distance in self._gaps[largest])
        return Gap(f"{', '.join(shown)}, by {absolute:.3g}", absolute, relative)

    def _difference(self, step: int, gap: Gap | None, compared: str) -> Difference | None:
        if gap is None:
            return None
        detail, max_abs, max_rel = gap
        series = self.a
        return Difference(
            series.mode, step, series.kind, series.name, detail, compared, max_abs, max_rel
        )
