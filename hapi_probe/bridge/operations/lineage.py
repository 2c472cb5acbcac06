"""Follow the batch axis of a call's inputs through Paddle's operations."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.tensor_map import TensorMap
from hapi_probe.bridge.watcher import Watcher

Shape = tuple[int, ...]

_ARITHMETIC = "add sub mul truediv floordiv pow mod matmul"  # untranslated
_METHODS = [
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    *(f"__{name}__" for name in ("gt", "ge", "lt", "le", "eq", "ne", "getitem", "setitem")),
    *("clone", "detach", "contiguous", "_copy_to"),
    *("_tensor_use_gpudnn", "_new_shared_tensor"),
]
RESHAPES = {"reshape", "flatten", "squeeze", "unsqueeze", "view_shape"}
_PRODUCTS = {"matmul", "bmm", "linear", "linear_v2", "mv"}
_ANY_ORDER = {"rmatmul", "addmm", "as_strided"}
_FIRST = ("x", "input")
# The axes of these operations' results begin with those of their first argument.
_LOOKUPS = {"embedding", "one_hot"}


class Lineage:
    """Tracks which tensors were computed from the batch, and where the batch axis is in each.

    The position is a number of `blocks`: the tensor could be reshaped to `[blocks, rows, -1]`. That
    stays valid after a reshape that merges the batch with another axis. A tensor has no position if
    it comes from an unwatched operation, or from one that may have put another axis there.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._places: TensorMap[int] = TensorMap()

    def begin(self, inputs: Iterable[Any], rows: int) -> None:
        """Start again from these tensors, whose first axis is a batch of `rows`."""
        self.rows, self._places = rows, TensorMap()
        for tensor in inputs if rows else ():
            self.add(tensor)

    def remove(self, tensor: Any) -> None:
        self._places.discard(tensor)

    def add(self, tensor: Any, blocks: int = 1) -> None:
        """Record that `tensor` holds the batch's rows, by default on its first axis."""
        self._places[tensor] = blocks

    def axis_of(self, tensor: Any) -> int | None:
        """Return the tensor's batch axis, or None if it is not known to have one."""
        blocks = self.blocks_of(tensor)
        return None if blocks is None else _own_axis(tuple(tensor.shape), blocks, self.rows)

    def watch(self, watcher: Watcher) -> None:
        """Wrap every operation, which takes some milliseconds."""
        for owner, name in operations():
            watcher.wrap(owner, name, functools.partial(self.run, name.strip("_")))

    def blocks_of(self, tensor: Any) -> int | None:
        """Return the batch's position in `tensor` as a number of blocks, or None if unknown."""
        return self._places.get(tensor)

    def run(self, name: str, operation: Any, /, *args: Any, **named: Any) -> Any:
        """Call the operation of this name, and follow the batch to its results."""
        # Shapes are read first, since the operation may work in place.
        sources = [
            (position, tuple(tensor.shape), blocks)
            for position, tensor in enumerate(tensor_arguments(args, named))
            if (blocks := self.blocks_of(tensor)) is not None
        ]
        result = operation(*args, **named)
        for made in _tensors_in([args[0] if name == "setitem" else result]) if sources else ():
            call = _Operation(name, args, named, tuple(made.shape))
            places = {self._place(call, *source) for source in sources}
            self.remove(made)
            if len(found := [place for place in places if place is not None]) == 1:
                self.add(made, found[0])
        return result

    def _place(self, call: _Operation, position: int, before: Shape, blocks: int) -> int | None:
        """Return the result's `blocks`, as derived from the tensor argument at `position`."""
        if self.rows == 1 or call.name in RESHAPES:
            return blocks if position == 0 or self.rows == 1 else None
        if (axis := _holding_axis(before, blocks, self.rows)) is None:
            return None
        after = call.result_shape
        fits = [
            new
            for new in call.possible_axes(position, axis, before)
            if 0 <= new < len(after) and after[new] == before[axis]
        ]
        if len(fits) != 1:
            return None
        return blocks // math.prod(before[:axis]) * math.prod(after[: fits[0]])


class _Operation(NamedTuple):
    """A call of an operation, and the shape of one of its results."""

    name: str
    args: tuple[Any, ...]
    named: dict[str, Any]
    result_shape: Shape

    def possible_axes(self, position: int, axis: int, shape: Shape) -> Iterable[int]:
        """Return the result's axes that an `axis` of the tensor at `position` may have become."""
        rank, added = len(shape), len(self.result_shape) - len(shape)
        is_unique = shape.count(shape[axis]) == 1
        if self.name == "transpose":
            order = next((value for value in self._values() if isinstance(value, list | tuple)), ())
            return [new for new, old in enumerate(order) if old in (axis, axis - rank)]
        if self.name in _LOOKUPS:
            return [axis] if position == 0 else []
        if self.name in _PRODUCTS and position < 2:
            flag = self.named.get(f"transpose_{'xy'[position]}", self.args[2 + position :][:1])
            is_turned = flag is True or (type(flag) is tuple and any(f is True for f in flag))
            if rank < 2 or rank - axis == 1 + (bool(position) != is_turned):  # summed over
                return []
            is_in_matrix = rank - axis <= 2 and added >= 0
            return [rank + added - 2 + position if is_in_matrix else axis + max(added, 0)]
        if self.name == "einsum":
            equation = next(value for value in self._values() if isinstance(value, str))
            given, _, made = equation.partition("->")
            letter = given.split(",")[position][axis]
            return [made.find(letter)] if "." not in equation else []
        if self.name in _ANY_ORDER:
            return []
        if added < 0 and not is_unique and self._may_drop(axis, rank):
            return []
        return range(axis + min(added, 0), axis + max(added, 0) + 1)

    def _values(self) -> list[Any]:
        return [*self.args, *self.named.values()]

    def _may_drop(self, axis: int, rank: int) -> bool:
        """Return True if the arguments name `axis`, as those of a sum over it do."""
        for value in self._values():
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, slice) or item is Ellipsis for item in items):  # a subscript
                return not all(isinstance(item, slice) for item in items[: axis + 1])
            if any(type(item) is int and item in (axis, axis - rank) for item in items):
                return True
        return False


@functools.cache
def operations() -> list[tuple[Any, str]]:
    """Return each `(owner, name)` through which Paddle's Python code calls an operation."""
    users = ("paddle._C_ops", "paddle._legacy_C_ops", "paddle.tensor", "paddle.nn.functional")
    found = [
        (module, name)
        for path, module in list(sys.modules.items())
        if path.startswith(users)
        for name, value in vars(module).items()
        if name in vars(paddle._C_ops) and "_grad" not in name and callable(value)
        if module is paddle._C_ops or inspect.isbuiltin(inspect.unwrap(value))
    ]
    return [*found, *((paddle.Tensor, name) for name in _METHODS), (paddle, "to_tensor")]


def tensor_arguments(args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    """Return the tensors among an operation's arguments, with its first argument first."""
    keys = sorted(named, key=lambda key: key not in _FIRST) if named else ()
    return list(_tensors_in([*args, *map(named.get, keys)]))


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if tensors.is_tensor(value):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors_in(value)


def _holding_axis(shape: Shape, blocks: int, rows: int) -> int | None:
    """Return the axis that is the batch, or that the batch was merged into."""
    for axis, length in enumerate(shape):
        earlier = math.prod(shape[:axis])
        if length and earlier and blocks % earlier == 0 == earlier * length % (blocks * rows):
            return axis
    return None


def _own_axis(shape: Shape, blocks: int, rows: int) -> int | None:
    axis = _holding_axis(shape, blocks, rows)
    return axis if axis is not None and shape[axis] == rows else None
