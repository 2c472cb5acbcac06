"""Fetch extra variables in a run of a program, without changing what the caller gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import nested, tensors
from hapi_probe.bridge.static import ir
from hapi_probe.bridge.static.copies import OldCopy, PirCopy, is_copy_of, version_of
from hapi_probe.common.text import listing, sentence
from hapi_probe.errors import UnsupportedError

_PARAMETERS = (
    "program",
    "feed",
    "fetch_list",
    "feed_var_name",
    "fetch_var_name",
    "scope",
    "return_numpy",
    "use_program_cache",
    "use_prune",
)
# The Executor's methods that run all steps in C++, where no step can be watched.
DATASET_METHODS = ("train_from_dataset", "infer_from_dataset")
# Functions that are called before each run that goes through `ExtraFetches`.
observers: list[Callable[[ir.ProgramGraph, RunCall], None]] = []


class RunCall:
    """The arguments of a call of `Executor.run`, however they were passed."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.arguments = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        program = self.arguments.get("program")
        self.program = ir.uncompiled(
            paddle.static.default_main_program() if program is None else program
        )
        feed = self.arguments.get("feed")
        if isinstance(feed, list | tuple) and len(feed) == 1:  # a batch for each device
            feed = feed[0]
        self.feed: Mapping[str, Any] = feed if isinstance(feed, Mapping) else {}

    @property
    def scope(self) -> Any:
        return self.arguments.get("scope") or paddle.static.global_scope()

    def runs(self, program: Any) -> bool:
        """Return True if this call runs `program`, or our copy of it."""
        return self.program is program or is_copy_of(self.program, program)


def refuse_unprobeable(program: Any) -> None:
    """Raise UnsupportedError for a program that is pipeline-parallel or was made from a graph."""
    if program is None:
        raise UnsupportedError(
            sentence(
                "This CompiledProgram was made from a graph, which has no variables to choose "
                "from. Make it from a Program."
            )
        )
    if getattr(program, "_pipeline_opt", None) or getattr(program, "_heter_pipeline_opt", None):
        raise UnsupportedError(
            sentence(
                "A pipeline-parallel program runs in micro-batches that cannot be fetched as one "
                "step. Probe the same network without the pipeline."
            )
        )


def learning_rate(program: Any, name: str | None, scope: Any) -> float | None:
    """Return the next run's learning rate: that of the scheduler, or in the variable `name`."""
    if (scheduler := getattr(program, "lr_scheduler", None)) is not None:
        return float(scheduler())
    stored = None if name is None else stored_value(name, scope)
    return None if stored is None else float(str(stored.flat[0]))  # 0.1, not 0.10000000149


def stored_value(name: str, scope: Any = None) -> np.ndarray | None:
    """Return a copy of a persistable variable in `scope` or the global one, if it has values."""
    held = (paddle.static.global_scope() if scope is None else scope).find_var(name)
    values = None if held is None else _copied(held.get_tensor())
    return tensors.from_bfloat16(values) if values is not None and values.dtype == "u2" else values


def _copied(value: Any, dtype: str = "") -> np.ndarray | None:
    """Copy a fed or fetched value of a variable of `dtype` to NumPy. Return None if it is empty."""
    if isinstance(value, paddle.Tensor):
        return tensors.to_numpy(value)
    if value is None or (hasattr(value, "_is_initialized") and not value._is_initialized()):
        return None
    plain = dtype and isinstance(value, list | tuple | int | float)
    array = np.array(value, tensors.numpy_dtype(dtype) if plain else None)
    return tensors.from_bfloat16(array) if dtype == "bfloat16" and array.dtype == "u2" else array


class ExtraFetches:
    """Adds fetches to the runs of one program. Paddle compiles once for each list of fetches."""

    def __init__(self, graph: ir.ProgramGraph) -> None:
        self.graph = graph
        self._built_in = [op.inputs[0] for op in graph.ops if op.type == "fetch"]
        self._copies: dict[tuple[ir.Mark, ...], PirCopy | OldCopy] = {}

    def run(
        self, run: Callable[..., Any], call: RunCall, marks: Sequence[ir.Mark]
    ) -> tuple[Any, dict[ir.Mark, np.ndarray | None]]:
        """Run `call`. Return the result that its caller expects, and the value at each mark."""
        for observer in observers[:]:
            observer(self.graph, call)
        found = self._before_the_run(call, marks)
        wanted = tuple(mark for mark in dict.fromkeys(marks) if mark not in found)
        if not wanted:
            return run(**call.arguments), found
        graph = self.graph
        needs_copy = any(map(graph.must_save, wanted)) or (
            graph.is_pir and (self._built_in or graph.works_in_place)
        )
        if call.program is not graph.program and (graph.is_pir or needs_copy):
            raise UnsupportedError(
                sentence(
                    "Two Probes cannot fetch from a program that works in place, even only on its "
                    "gradients, or that was loaded for inference. Name all that you need in one "
                    "Probe."
                )
            )
        given = nested.as_list(call.arguments.get("fetch_list"))
        own = _flat(given)
        variables = [self.graph.variables[mark.key] for mark in wanted]
        # As arrays, Paddle would refuse the sequence tensors among the added fetches.
        arguments = call.arguments | {"return_numpy": False}
        if not graph.is_pir:
            self._refuse_pruned(call, own, variables)
        if needs_copy:
            copy = self._copy_fetching(wanted)
            arguments["program"] = copy.like(call.arguments.get("program"))
            # The old IR takes operations only inside the pair that `minimize` returns.
            asked = nested.map_leaves(copy.counterpart, own if graph.is_pir else given)
            arguments["fetch_list"] = [*asked, *copy.added]
        elif not graph.is_pir:
            # A loaded program's own fetches fill the first places, asked for or not.
            unasked = self._built_in[len(own) :]
            arguments["fetch_list"] = [*given, *unasked, *(mark.key for mark in wanted)]
        else:
            arguments["fetch_list"] = [*given, *(variable.handle for variable in variables)]
        fetched = run(**arguments)
        returned, added = fetched[: -len(wanted)], fetched[-len(wanted) :]
        for mark, variable, value in zip(wanted, variables, added, strict=True):
            found[mark] = _copied(value, variable.dtype)
        if call.arguments.get("return_numpy", True):
            returned = paddle.base.executor.as_numpy(returned, copy=True)
        return returned, found

    def _before_the_run(
        self, call: RunCall, marks: Sequence[ir.Mark]
    ) -> dict[ir.Mark, np.ndarray | None]:
        """Return the values read before the run: feeds, and parameters before any update."""
        found = {}
        for mark in marks:
            variable = self.graph.variables[mark.key]
            if variable.role is ir.Role.FED and variable.name in call.feed and not mark.writes:
                found[mark] = _copied(call.feed[variable.name], variable.dtype)
            elif variable.role is ir.Role.STORED and mark.writes == 0:
                if (held := call.scope.find_var(variable.name)) is not None:
                    found[mark] = _copied(held.get_tensor(), variable.dtype)
                elif variable.writes:
                    found[mark] = None
        return found

    def _refuse_pruned(self, call: RunCall, own: list[Any], added: list[ir.Variable]) -> None:
        """Raise UnsupportedError if an added fetch would make pruned operations run again."""
        chosen = [item for item in own if isinstance(item, paddle.base.framework.Operator)]
        if not (chosen or call.arguments.get("use_prune")):
            return
        keys = [item for item in own if isinstance(item, str)]
        keys += [item.name for item in own if ir.is_variable(item)]
        keys += [key for op in chosen for key in op.output_arg_names]
        keys += [key for op in self.graph.ops if op.updates and not chosen for key in op.outputs]
        needed = self.graph.needed_for(keys)
        if lost := [variable.name for variable in added if variable.key not in needed]:
            raise UnsupportedError(
                sentence(
                    "This run prunes {names} from the program, and fetching that would change what "
                    "runs. Add it to your own fetch_list, or run without pruning.",
                    names=listing(lost),
                )
            )

    def _copy_fetching(self, marks: tuple[ir.Mark, ...]) -> PirCopy | OldCopy:
        known = self._copies.get(marks)
        if known is None or known.version != version_of(self.graph.program):
            if self.graph.is_pir:
                self._copies[marks] = PirCopy(self.graph, marks, len(self._built_in))
            else:
                self._copies[marks] = OldCopy(self.graph, marks)
        return self._copies[marks]


def _flat(fetch_list: Sequence[Any]) -> list[Any]:
    """Flatten `fetch_list` as Paddle does. The result of `minimize` gives only its operations."""
    flat: list[Any] = []
    for item in fetch_list:
        if isinstance(item, tuple) and item and isinstance(item[0], list | tuple):
            item = item[0]
        flat += item if isinstance(item, list | tuple) else [item]
    return flat
