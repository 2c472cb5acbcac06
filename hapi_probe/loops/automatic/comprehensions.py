"""Recognise `[network(view) for view in views]`, whose calls are one step."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

from hapi_probe.common.lines import is_users

_COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_LEAVES_THE_GRAPH = frozenset(["item", "numpy", "tolist", "float"])


def collects_outputs() -> bool:
    """Return True if the nearest loop around the running call is a comprehension of tensors."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame) and (found := _loop_collects(frame.f_code, frame.f_lasti)) is not None:
            return found
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _loop_collects(code: CodeType, offset: int) -> bool | None:
    """Return whether the innermost loop around `offset` collects tensors; None without a loop."""
    instructions = list(dis.get_instructions(code))
    if any(each.offset == offset and each.opname == "UNPACK_SEQUENCE" for each in instructions):
        return True  # `first, second = map(network, views)`
    for last, jump in itertools.pairwise(instructions):
        if jump.opcode in (*dis.hasjrel, *dis.hasjabs) and jump.argval <= offset < jump.offset:
            body = (each for each in instructions if jump.argval <= each.offset < jump.offset)
            names = (each.argval for each in body if each.opcode in dis.hasname)
            is_comprehension = code.co_name == "<genexpr>" or last.opname in _COLLECTS
            return is_comprehension and _LEAVES_THE_GRAPH.isdisjoint(names)
    return None
