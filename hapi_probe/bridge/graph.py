"""Read the autograd graph: which operations lead to a tensor."""

from __future__ import annotations

import collections
import ctypes
import functools
import sys
from collections.abc import Collection, Iterable
from typing import Any

import paddle

Node = Any  # the same object for the same operation, while it is held
_MOST_NODES = 100_000
# Operations whose gradient is zero everywhere.
FLAT = frozenset(("Round", "Floor", "Ceil", "Sign", "Trunc"))
# Operations that move, copy or drop values, and leave the rest as they are.
MOVING = frozenset(
    (
        *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "ViewShape", "Contiguous"),
        *("Cast", "Assign", "Slice", "StridedSlice", "Gather", "GatherNd", "IndexSelect"),
        *("MaskedSelect", "IndexElementwiseGet", "Dropout", "BilinearInterp", "NearestInterp"),
    )
)


@functools.cache
def _leaks() -> bool:
    """Whether each read of `grad_fn` leaks a reference, which would keep a whole graph for good."""
    leaf = paddle.Tensor()
    leaf.stop_gradient = False
    node = leaf.grad_fn
    before = sys.getrefcount(node)
    return leaf.grad_fn is node is not None and sys.getrefcount(node) > before


def node_of(tensor: Any) -> Node | None:
    """The operation that made the tensor; None if no gradient can flow back from it."""
    if not isinstance(tensor, paddle.Tensor) or tensor.stop_gradient:
        return None
    node = tensor.grad_fn
    if node is not None and _leaks():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def kind(node: Node | None) -> str:
    """The operation's name, such as "Softmax"."""
    return "" if node is None else node.name().removesuffix("GradNode")


def trail(node: Node | None, through: Collection[str] = MOVING) -> list[Node]:
    """The node and those before it, up to the first that is not of one of these kinds."""
    found = []
    while node is not None:
        found.append(node)
        node = next(iter(node.next_functions), None) if kind(node) in through else None
    return found


def upstream(nodes: Iterable[Node | None], ends: Collection[str] = ()) -> set[Node] | None:
    """The nodes and all that leads to them, not past the kinds in `ends`. None if too many."""
    waiting = [node for node in nodes if node is not None]
    found = set(waiting)
    while waiting:
        if len(found) > _MOST_NODES:
            return None
        node = waiting.pop()
        for earlier in () if ends and kind(node) in ends else node.next_functions:
            if earlier is not None and earlier not in found:
                found.add(earlier)
                waiting.append(earlier)
    return found


def reaches(node: Node | None, targets: Collection[Node]) -> bool:
    """Return True if one of `targets` is the node, or leads to it."""
    waiting = collections.deque([] if node is None else [node])
    found: set[Node] = set()
    while waiting and len(found) < _MOST_NODES:
        if (node := waiting.popleft()) in targets:
            return True
        waiting += (new := set(node.next_functions) - found - {None})
        found |= new
    return False
