"""Read the script's bytecode, to find the loops around the running call."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from hapi_probe.common.lines import is_users, stored_names

_COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_OF_A_FOR = ("EXTENDED_ARG", "FOR_ITER", "UNPACK_", "STORE_")  # before its body
_LEAVES_THE_GRAPH = frozenset(["item", "numpy", "tolist", "float"])

# The code and the running instruction's offset of each of the script's frames, innermost first.
Stack = list[tuple[CodeType, int]]


class Loop(NamedTuple):
    """A `for` or `while` loop of the script's, or a comprehension."""

    code: CodeType
    offsets: range
    collects: bool  # it only collects tensors, as `[network(view) for view in views]` does
    variables: Sequence[str] = ()  # they keep their values while an inner loop runs
    is_for: bool = True

    def surrounds(self, stack: Stack) -> bool:
        return any(code is self.code and offset in self.offsets for code, offset in stack)


def users_frames() -> list[FrameType]:
    """Return the frames of the script's own code that are running, innermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        found += [frame] if is_users(frame) else []
        frame = frame.f_back
    return found


def running_stack() -> Stack:
    return [(frame.f_code, frame.f_lasti) for frame in users_frames()]


def innermost_loop(stack: Stack) -> Loop | None:
    return next((loops[-1] for loops in itertools.starmap(loops_around, stack) if loops), None)


def collects_outputs() -> bool:
    """Return True if the nearest loop around the running call is a comprehension of tensors."""
    return (loop := innermost_loop(running_stack())) is not None and loop.collects


@functools.lru_cache(maxsize=1024)
def loops_around(code: CodeType, offset: int) -> list[Loop]:
    """Return the loops of `code` that surround this instruction, outermost first."""
    instructions = list(dis.get_instructions(code))
    if sys.version_info >= (3, 12):  # exception handlers come last, and jump back
        instructions = [
            *itertools.takewhile(lambda one: one.opname != "PUSH_EXC_INFO", instructions)
        ]
    # By where a loop begins, the instruction before its last jump back: `continue` also jumps.
    ends = {
        jump.argval: last.offset
        for last, jump in itertools.pairwise(instructions)
        if jump.opcode in (*dis.hasjrel, *dis.hasjabs) and jump.argval <= offset < jump.offset
    }
    # A `while` tests its condition in two places, and `continue` goes to the first of them.
    starts = [a for a in sorted(ends) if not any(a < b and ends[a] < ends[b] for b in ends)]
    bodies = [[one for one in instructions if at <= one.offset <= ends[at]] for at in starts]
    found = [_loop_of(code, *pair) for pair in itertools.pairwise([*bodies, []])]
    if any(each.offset == offset and each.opname == "UNPACK_SEQUENCE" for each in instructions):
        found.append(Loop(code, range(offset, offset + 1), True))  # `a, b = map(network, views)`
    return found


def _loop_of(
    code: CodeType, body: Sequence[dis.Instruction], inner: Sequence[dis.Instruction]
) -> Loop:
    """Return the loop with this `body`. `inner` is the body of the next loop inside it, if any."""
    names = (one.argval for one in body if one.opcode in dis.hasname)
    is_comprehension = code.co_name == "<genexpr>" or body[-1].opname in _COLLECTS
    head = [*itertools.takewhile(lambda one: one.opname.startswith(_OF_A_FOR), body)]
    is_for = any(one.opname == "FOR_ITER" for one in head)
    own, changing = (head, body[len(head) :]) if is_for else (body, inner)
    variables = sorted({*stored_names(own)} - {*stored_names(changing)})
    collects = is_comprehension and _LEAVES_THE_GRAPH.isdisjoint(names)
    return Loop(code, range(body[0].offset, body[-1].offset + 1), collects, variables, is_for)
