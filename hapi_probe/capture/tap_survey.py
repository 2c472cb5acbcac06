"""Which taps a network may offer, read from its code.

A tap has no name until it runs, yet a misspelt layer should be refused before training.
"""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.taps import tap

_LIBRARIES = ("paddle", "numpy", "hapi_probe", "pytest", "_pytest", "PIL", "zarr")
_DEPTH = 4


@dataclass
class TapSurvey:
    names: set[str] = field(default_factory=set)
    computed: bool = False  # some tap's name is only made at run time


def survey(roots: Iterable[Any]) -> TapSurvey:
    """Search layers, functions and frames, and the user's code that they refer to."""
    found = TapSurvey()
    seen: set[int] = set()
    level = list(roots)
    for _ in range(_DEPTH):
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen.update(fresh)
        level = []
        for item in fresh.values():
            for code, scope in _code_of(item):
                aliases = {name for name, value in scope.items() if value is tap}
                _read(code, aliases | {"tap"}, found)
                level += scope.values()
    return found


def _code_of(item: Any) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    """Each piece of code, with the objects that it names."""
    if isinstance(item, types.FrameType):
        yield from _with_scope(item.f_code, {**item.f_globals, **item.f_locals})
    elif isinstance(item, types.MethodType | staticmethod | classmethod):
        yield from _code_of(item.__func__)
    elif isinstance(item, functools.partial):
        yield from _code_of(item.func)
    elif isinstance(item, types.FunctionType):
        if not _is_library(item.__module__):
            cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
            closed = {name: cell.cell_contents for name, cell in cells if _is_set(cell)}
            yield from _with_scope(item.__code__, {**item.__globals__, **closed})
        if hasattr(item, "__wrapped__"):
            yield from _code_of(item.__wrapped__)
    elif isinstance(item, type):
        for base in item.__mro__:
            if not _is_library(base.__module__):
                yield from _functions_in(vars(base))
    elif callable(item):
        yield from _code_of(type(item))
        yield from _functions_in(getattr(item, "__dict__", {}))


def _functions_in(members: Any) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    kinds = types.FunctionType | types.MethodType | functools.partial | staticmethod | classmethod
    for member in list(members.values()):
        if type(member).__name__.endswith("StaticFunction"):
            member = member.dygraph_function
        if isinstance(member, kinds):
            yield from _code_of(member)


def _with_scope(
    code: types.CodeType, namespace: dict[str, Any]
) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    named = (*code.co_names, *code.co_freevars, *code.co_cellvars, *code.co_varnames)
    scope = {name: namespace[name] for name in named if name in namespace}
    for module in [value for value in scope.values() if isinstance(value, types.ModuleType)]:
        if not _is_library(module.__name__):
            members = vars(module)
            scope |= {f".{name}": members[name] for name in code.co_names if name in members}
    yield code, scope
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_scope(constant, namespace)


def _read(code: types.CodeType, aliases: set[str], found: TapSurvey) -> None:
    if aliases.isdisjoint((*code.co_names, *code.co_freevars, *code.co_varnames)):
        return
    steps = [i for i in dis.get_instructions(code) if i.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for position, step in enumerate(steps):
        if step.opname.startswith("LOAD_") and step.opname not in ("LOAD_CONST", "LOAD_CLOSURE"):
            loaded = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            if loaded in aliases:
                name = _constant_argument(steps[position + 1 :])
                found.computed |= name is None
                found.names |= set() if name is None else {name}


def _constant_argument(steps: list[dis.Instruction]) -> str | None:
    """The string loaded first, unless it is only the start of a longer expression."""
    if not steps or steps[0].opname != "LOAD_CONST" or not isinstance(steps[0].argval, str):
        return None
    depth, resume_at = 1, 0
    for step in steps[1:]:
        if step.offset < resume_at:  # the other branch of a conditional argument
            continue
        if step.opname == "JUMP_FORWARD":
            resume_at = step.argval
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth <= 1 and step.opcode not in dis.hasjrel:
            return steps[0].argval if depth < 1 else None
    return None


def _is_set(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


@functools.cache
def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    if top in _LIBRARIES or top in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return top in sys.stdlib_module_names and file.startswith(sysconfig.get_path("stdlib"))
