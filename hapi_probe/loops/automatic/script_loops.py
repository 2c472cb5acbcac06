"""Read the script's bytecode, to find the innermost loop around the running call."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from hapi_probe.common.lines import is_users

_COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_LEAVES_THE_GRAPH = frozenset(["item", "numpy", "tolist", "float"])

# The code and the running instruction's offset of each of the script's frames, innermost first.
Stack = list[tuple[CodeType, int]]


class Loop(NamedTuple):
    """A `for` or `while` loop of the script's, or a comprehension."""

    code: CodeType
    offsets: range
    collects: bool  # it only collects tensors, as `[network(view) for view in views]` does

    def surrounds(self, stack: Stack) -> bool:
        return any(code is self.code and offset in self.offsets for code, offset in stack)


def running_stack() -> Stack:
    found: Stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        found += [(frame.f_code, frame.f_lasti)] if is_users(frame) else []
        frame = frame.f_back
    return found


def innermost_loop(stack: Stack) -> Loop | None:
    return next(filter(None, itertools.starmap(_loop_around, stack)), None)


def collects_outputs() -> bool:
    """Return True if the nearest loop around the running call is a comprehension of tensors."""
    return (loop := innermost_loop(running_stack())) is not None and loop.collects


@functools.lru_cache(maxsize=1024)
def _loop_around(code: CodeType, offset: int) -> Loop | None:
    instructions = list(dis.get_instructions(code))
    if sys.version_info >= (3, 12):  # exception handlers come last, and jump back
        instructions = [
            *itertools.takewhile(lambda one: one.opname != "PUSH_EXC_INFO", instructions)
        ]
    if any(each.offset == offset and each.opname == "UNPACK_SEQUENCE" for each in instructions):
        return Loop(code, range(offset, offset + 1), True)  # `first, second = map(network, views)`
    # By where a loop begins, the instruction before its last jump back: `continue` also jumps.
    ends = {
        jump.argval: last
        for last, jump in itertools.pairwise(instructions)
        if jump.opcode in (*dis.hasjrel, *dis.hasjabs) and jump.argval <= offset < jump.offset
    }
    if not ends:
        return None
    last = ends[start := max(ends)]
    offsets = range(start, last.offset + 1)
    names = (
        one.argval for one in instructions if one.offset in offsets and one.opcode in dis.hasname
    )
    is_comprehension = code.co_name == "<genexpr>" or last.opname in _COLLECTS
    return Loop(code, offsets, is_comprehension and _LEAVES_THE_GRAPH.isdisjoint(names))
