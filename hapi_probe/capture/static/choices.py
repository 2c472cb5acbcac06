"""Which variables and taps of a program the `layers` and `metrics` options name."""

from __future__ import annotations

from typing import Any

from paddle.nn import Layer

from hapi_probe import globs
from hapi_probe.bridge.static import ir, program_taps
from hapi_probe.capture.static.fetched import Target
from hapi_probe.capture.tracer import TAP_CLASS
from hapi_probe.errors import OptionError, UnknownNameError
from hapi_probe.options import as_tuple
from hapi_probe.text import closest, listing

# So that the health rules for these layers also hold for the bare operations.
_LAYER_CLASSES = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "hard_sigmoid": "Hardsigmoid",
    "hardsigmoid": "Hardsigmoid",
}


class Choices:
    """Everything in a program that has a name, in the order in which it is computed."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._variables = {v.name: v for v in graph.variables.values() if v.name}
        taps = program_taps.taps_of(graph)
        self._taps = {name: Target(name, mark, TAP_CLASS) for name, mark in taps.items()}
        self._positions: dict[str, int] = {}
        for position, op in enumerate(graph.ops):
            for key in op.outputs:
                if graph.variables[key].role is not ir.Role.STORED:
                    self._positions.setdefault(key, position)
        # What a glob or a function can choose; a mask or a gradient has to be named in full.
        self._offered = self._in_order(
            [
                *self._taps.values(),
                *(_target(v) for v in self._variables.values() if v.role is not ir.Role.SIDE),
            ]
        )

    def for_layers(self, option: Any) -> list[Target]:
        if option is None:
            return [target for target in self._offered if self._is_default(target)]
        return self._in_order([target for item in as_tuple(option) for target in self._all(item)])

    def one(self, item: Any, option: str) -> Target:
        """What a variable, or a whole name, stands for."""
        if ir.is_variable(item):
            if (variable := self._graph.variables.get(ir.key_of(item))) is None:
                raise UnknownNameError(
                    f"A variable in `{option}`, of the shape {list(item.shape)}, belongs to "
                    "another program than the attached one. For a clone, give its name or a tap's."
                )
            return _target(variable)
        if not isinstance(item, str):
            raise OptionError(f"`{option}` holds {item!r}, which is no variable and no name.")
        if item in self._taps:
            return self._taps[item]
        if item in self._variables:
            return _target(self._variables[item])
        raise self._no_match(item, option)

    def _all(self, item: Any) -> list[Target]:
        if isinstance(item, str):
            # A name may be both a tap's and a variable's, and the tap may have several parts.
            tapped = [t for t in self._taps.values() if globs.matches_series(item, t.name)]
            if item in self._variables and item not in self._taps:
                return [*tapped, self.one(item, "layers")]
            if found := tapped + [t for t in self._offered if self._matches(item, t)]:
                return found
            raise self._no_match(item, "layers")
        if isinstance(item, Layer | type):
            raise OptionError(
                f"`layers` holds {getattr(item, '__name__', type(item).__name__)}, and a program "
                "knows no layers. Give the variable that the layer returned, or tap it."
            )
        if callable(item):
            named = [(t, self._graph.variables.get(t.mark.key)) for t in self._offered]
            if found := [t for t, v in named if v is not None and item(t.name, v.handle)]:
                return found
            names = listing((target.name for target in self._offered), 20)
            raise UnknownNameError(f"The function in `layers` accepts none of: {names}.")
        return [self.one(item, "layers")]

    def _matches(self, pattern: str, target: Target) -> bool:
        """`relu_3` and `relu_*` also stand for the results of these operations."""
        if target.layer_class == TAP_CLASS:
            return False
        variable = self._graph.variables[target.mark.key]
        if variable.obstacle is ir.NO_TENSOR:
            return False
        stem = target.name.partition(".tmp_")[0]
        return globs.matches(pattern, target.name) or globs.matches(pattern, stem)

    def _is_default(self, target: Target) -> bool:
        if target.layer_class == TAP_CLASS:
            return True
        variable = self._graph.variables[target.mark.key]
        return (
            variable.role is ir.Role.RESULT and "float" in variable.dtype and variable.shape != ()
        )

    def _in_order(self, targets: list[Target]) -> list[Target]:
        unique: dict[str, Target] = {}
        for target in targets:
            unique.setdefault(target.name, target)
        return sorted(unique.values(), key=lambda target: self._positions.get(target.mark.key, -1))

    def _no_match(self, name: str, option: str) -> UnknownNameError:
        shown = {
            target.name: variable
            for target in self._offered
            if (variable := self._graph.variables.get(target.mark.key)) and not variable.obstacle
        }
        lines = [f"{name!r} in `{option}` matches no variable and no tap of the program."]
        if (hint := closest(name, shown)).startswith("Closest"):
            lines[0] += f" {hint}"
        choices = [f"{n} {list(v.shape)}" for n, v in shown.items() if v.role is not ir.Role.STORED]
        lines.append(
            f"Choose from: {listing(choices, 60)}." if choices else "The program is empty."
        )
        return UnknownNameError("\n  ".join(lines))


def _target(variable: ir.Variable) -> Target:
    kind = variable.op_type if variable.role in (ir.Role.RESULT, ir.Role.SIDE) else ""
    return Target(variable.name, ir.Mark(variable.key), _LAYER_CLASSES.get(kind, kind))
