"""Name the figures that a step itself shows: its losses, and the numbers that `forward` returns."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import paddle

from hapi_probe.bridge import nested, tensors
from hapi_probe.loops.automatic.loaders import LoaderPass
from hapi_probe.record import RESERVED_COLUMNS, is_learning_rate

_MOST_TERMS = 8


class Objectives:
    """Names the columns of a step's losses, so that two objectives never share a column.

    `loss` is the sum over a step's backward passes. A few separate terms are also kept, as
    `loss_0`, `loss_1` and so on. If optimizers take turns, only the steps that use the same
    optimizers as the first step have `loss`.
    """

    def __init__(self) -> None:
        self._first: tuple[set[int], LoaderPass | None] | None = None  # its optimizers and pass
        self._numbers: dict[tuple[int, int], int] = {}  # by optimizer, and place among its losses
        self._take_turns = False
        # The latest step's optimizers and pass, if it had one loss.
        self._like_the_last: object = None

    def columns(
        self,
        terms: Sequence[Any],
        by: Sequence[int],
        its_pass: LoaderPass | None,
        is_partial: bool = False,
    ) -> dict[str, Any]:
        """Return the losses in `terms` by column name. `by` identifies each one's optimizer.

        `is_partial` says that the step left out an optimizer, which later steps may use.
        """
        is_numbered = len(terms) > 1 or self._take_turns or is_partial
        if terms and (by, its_pass) == self._like_the_last and not is_numbered:
            return {"loss": terms[0]}
        self._like_the_last = (by, its_pass) if len(terms) == 1 else None
        numbers, is_main = list(range(len(terms))), True
        if terms and len(by) == len(terms):
            earlier = self._first and self._first[1]
            goes_on = earlier is its_pass or (earlier is not None and not earlier.is_over)
            if self._first is None or not (self._take_turns or goes_on):
                self._first, self._numbers = (set(by), its_pass), {}
            keys = ((optimizer, by[:n].count(optimizer)) for n, optimizer in enumerate(by))
            numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys]
            is_main = set(by) == self._first[0]
            self._take_turns |= not is_main
        found = {"loss": _sum(terms)} if terms and is_main else {}
        if (is_numbered or self._take_turns) and len(terms) <= _MOST_TERMS:
            found |= {f"loss_{number}": term for number, term in zip(numbers, terms, strict=True)}
        return found

    def of_unknown_optimizer(self, terms: Sequence[Any]) -> dict[str, Any]:
        """Return the column of losses whose update is still to come, unless that may be wrong."""
        return {} if self._take_turns else {"loss": _sum(terms)}


def _sum(terms: Sequence[Any]) -> Any:
    if len(terms) == 1:
        return terms[0]
    with tensors.no_grad_eager():
        alike = (t if isinstance(t, float) else t.astype("float32").reshape([]) for t in terms)
        return functools.reduce(operator.add, alike)


def of_output(output: Any, rows: int) -> dict[str, Any]:
    """Return the floating-point scalars that a network's `output` holds under a name."""
    found = {}
    for path, value in () if tensors.is_tensor(output) else nested.leaves(output):
        name = path[-1] if path else None
        if not isinstance(name, str) or name in RESERVED_COLUMNS or is_learning_rate(name):
            continue
        if not isinstance(value, paddle.Tensor) or "float" not in tensors.dtype_name(value):
            continue
        # In a batch of one, a single number may be that sample's prediction.
        is_single = not value.ndim or (value.shape == [1] and (rows != 1 or "loss" in name.lower()))
        if is_single and tensors.has_values(value):
            found[name] = tensors.number_of(value)
    return found
