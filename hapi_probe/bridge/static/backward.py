"""The gradients of a program's variables, in both IRs."""

from __future__ import annotations

import collections
import re

from hapi_probe.bridge.static import ir, pir_backward

# The old IR's names for a variable's gradient: a second backward pass adds `grad/` or a number.
_OLD_NAME = re.compile(rf"(?:grad/)*(.+?){ir.GRAD}(?:_\d+)?")
_NONE = "they are frozen, are integers, or do not lead to the loss"
_NESTED = ", or a branch or a loop of the program hides their gradients"
_SEVERAL = "several backward passes of the program give each a gradient"
_IN_PLACE = "an operation changes them in place, so the gradient may be that of another value"


class Backward:
    """What the backward pass of a program computes."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._keys = pir_backward.gradients_in(graph.program) if graph.is_pir else _by_name(graph)
        # Clipping, weight decay and AMP may go on to change a gradient in place.
        self._writes = collections.Counter(
            key for op in graph.ops if not (op.updates or graph.is_pir) for key in op.outputs
        )
        scales = [
            key
            for op in graph.ops
            if op.type == "check_finite_and_unscale"
            for key in op.inputs
            if graph.variables[key].role is ir.Role.STORED
        ]
        # What AMP multiplies the loss by, as the step begins.
        self.loss_scale = ir.Mark(scales[0], 0) if scales else None

    @property
    def exists(self) -> bool:
        return bool(self._keys)

    def gradient(self, key: str) -> ir.Mark | str:
        """The gradient as the backward pass leaves it; or why such variables have none."""
        graph, found = self._graph, self._keys.get(key, [])
        if not self.exists:
            return "the program has no backward pass"
        if not found or "float" not in graph.variables[key].dtype:
            return _NONE + _NESTED * (graph.is_pir and any(op.nests for op in graph.ops))
        if len(found) > 1:
            return _SEVERAL
        variable = graph.variables[key]
        own_writes = variable.role is not ir.Role.FED and not graph.is_pir
        if variable.role is not ir.Role.STORED and variable.writes > own_writes:
            return _IN_PLACE
        mark = ir.Mark(found[0], self._writes[found[0]])
        if (obstacle := graph.obstacle(mark)) is not None:
            return f"the gradient cannot be fetched, as {obstacle}"
        return mark


def _by_name(graph: ir.Graph) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for name in dict.fromkeys(key for op in graph.ops for key in op.outputs):
        if (match := _OLD_NAME.fullmatch(name)) and match[1] in graph.variables:
            found[match[1]].append(name)
    return dict(found)
