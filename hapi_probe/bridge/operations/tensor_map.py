"""`TensorMap`, which remembers something about tensors without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class TensorMap(Generic[_Value]):
    """A mapping from tensors, which it holds weakly."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], _Value]] = {}

    def __setitem__(self, tensor: Any, value: _Value) -> None:
        self._items[id(tensor)] = weakref.ref(tensor), value

    def discard(self, tensor: Any) -> None:
        self._items.pop(id(tensor), None)

    def get(self, tensor: Any) -> _Value | None:
        known = self._items.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def items(self) -> list[tuple[Any, _Value]]:
        found = ((reference(), value) for reference, value in self._items.values())
        return [(tensor, value) for tensor, value in found if tensor is not None]

    def keep(self, is_wanted: Callable[[_Value], Any]) -> None:
        self._items = {key: item for key, item in self._items.items() if is_wanted(item[1])}
