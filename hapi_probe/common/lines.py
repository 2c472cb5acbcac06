"""Find the line of the user's own code that made a call or raised an error."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from hapi_probe.common.privacy import is_installed, masked, relative
from hapi_probe.common.text import sentence

_NOT_USERS = {"paddle", "hapi_probe", "numpy", "PIL", "decorator", *sys.stdlib_module_names}


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        code = masked(linecache.getline(self.file, self.number).strip())
        place = sentence("{file}, line {number}", file=relative(self.file), number=self.number)
        return sentence("{place} (`{code}`)", place=place, code=code[:120]) if code else place


def syntax_tree(source: str) -> ast.AST:
    """Parse the user's source. An edited file or a notebook's cell may give an empty tree."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warned about this source on import
        return ast.parse(source)
    return ast.Module([], [])


def stored_names(instructions: Iterable[dis.Instruction]) -> list[str]:
    """Return the variables that these instructions assign or delete, in order."""
    names = []
    for each in instructions:
        # Python 3.13 joins two instructions into one, such as STORE_FAST_LOAD_FAST.
        actions = re.findall(r"(STORE|DELETE|LOAD)_(?:FAST|DEREF|NAME|GLOBAL)", each.opname)
        targets = each.argval if len(actions) > 1 else [each.argval]
        names += [name for action, name in zip(actions, targets, strict=False) if action != "LOAD"]
    return names


def uncaught_error() -> BaseException | None:
    """Return the exception that has ended the script. In a notebook, none ends it."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def is_users(frame: FrameType) -> bool:
    """Return True if the frame runs the user's code: none of the packages in `_NOT_USERS`."""
    return _package_of(frame) not in _NOT_USERS


def users_frame(frame: FrameType | None, *, direct: bool = False) -> FrameType | None:
    """Return the user's innermost frame from `frame` outwards. With `direct`, check only that."""
    while frame is not None and not is_users(frame):
        frame = None if direct else frame.f_back
    return frame


def line_of(frame: FrameType | None, *, direct: bool = False) -> Line | None:
    """Return the user's innermost line from `frame` outwards. With `direct`, check only `frame`."""
    frame = users_frame(frame, direct=direct)
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def discards_result(frame: FrameType | None) -> bool:
    """Return True if the user's innermost running call is a statement whose result is unused."""
    if (frame := users_frame(frame)) is None:
        return False
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next((each.opname for each in later), "") == "POP_TOP"


def line_of_error(error: BaseException) -> Line | None:
    """Return the user's innermost line in the exception's traceback.

    If all the user's code is installed, as PaddleSeg is, return the innermost line of the outermost
    package.
    """
    frames = [(f, number) for f, number in traceback.walk_tb(error.__traceback__) if is_users(f)]
    own = [one for one in frames if not is_installed(one[0].f_code.co_filename)]
    own = own or [one for one in frames if _package_of(one[0]) == _package_of(frames[0][0])]
    return Line(own[-1][0].f_code.co_filename, own[-1][1]) if own else None


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    """Return a frame's variables.

    Return an empty dict for a user's function that may call `locals()` or `vars()`, since reading
    `f_locals` would change the dict that it got.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    if ("locals" in code.co_names or "vars" in code.co_names) and is_users(frame):
        return {}
    found = dict(copy := frame.f_locals)
    # Before Python 3.13 the copy stays on the frame, and would keep deleted objects alive.
    if type(copy) is dict and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return found


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def distance_to_for(frame: FrameType | None) -> int | None:
    """Return how many generators lie between `frame` and the user's `for` that awaits its item.

    Return None if the user's code gets the item in another way, as with `next`.
    """
    distance = 0
    while (frame := users_frame(frame)) is not None:
        code = frame.f_code
        if not (code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"):
            return distance if _operation_at(code, frame.f_lasti) == "FOR_ITER" else None
        frame, distance = frame.f_back, distance + 1
    return None


@functools.lru_cache(maxsize=256)
def _operation_at(code: CodeType, offset: int) -> str:
    """Return the running operation's name. `offset` may be in its prefix or in its cache."""
    every = list(dis.get_instructions(code))
    running = every[sum(each.offset <= offset for each in every) - 1 :]
    return next((each.opname for each in running if each.opname != "EXTENDED_ARG"), "")
