"""Wrap functions and methods temporarily, and restore them afterwards."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from hapi_probe.common.privacy import is_our_file

_ABSENT: Any = object()


class _Wrapper:
    """The replacement for `owner.name`, which calls `around(original, *args, **kwargs)`."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self.owner, self.name, self.around = owner, name, around
        self.shadowed = vars(owner).get(name, _ABSENT)
        # As `functools.wraps`, which is too slow for wrappers that are set on every step.
        self.original = self.__wrapped__ = original = getattr(owner, name)
        self.__doc__, self.__module__ = original.__doc__, getattr(original, "__module__", "")
        if name == "__getitem__" and type(original) is types.FunctionType:
            # Python 3.13 caches this method for `x[i]`, and stops noticing that a class has changed
            # after some hundred changes. Assigning the code drops the function from that cache.
            original.__code__ = original.__code__

    def __getattr__(self, name: str) -> Any:
        if name in functools.WRAPPER_ASSIGNMENTS:
            return getattr(self.original, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.original, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the owner must call its own method, not the wrapped one of the original.
        if self.shadowed is not _ABSENT:
            return functools.partial, (self.shadowed,)
        return functools.partial, (_call_method, self.owner, self.name)

    def remove(self) -> None:
        current = vars(self.owner).get(self.name)
        if current is self:
            if self.shadowed is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.shadowed)
            return
        # Somebody wrapped it again: step out of the chain, or at least become transparent.
        self.around = lambda original, *args, **kwargs: original(*args, **kwargs)
        while isinstance(current, _Wrapper):
            if current.shadowed is self:
                current.shadowed, current.original = self.shadowed, self.original
                return
            current = current.shadowed


def caller_of_wrappers(frame: Any) -> types.FrameType:
    """Return the frame that called a `_Wrapper`'s `frame`, skipping our outer wrappers."""
    name, caller = frame.f_locals["self"].name, frame.f_back
    while (frame := frame.f_back) is not None and is_our_file(frame.f_code.co_filename):
        if frame.f_code is _Wrapper.__call__.__code__ and frame.f_locals["self"].name == name:
            caller = frame.f_back
    return caller


def unwrapped(function: Any) -> Any:
    """Return the function that lies under any wrappers of ours."""
    while type(function) is _Wrapper:
        function = function.original
    return function


def subclasses(kind: Any) -> Iterator[type]:
    """Yield a class and all of its subclasses, direct or not. Each may define its own method."""
    yield kind
    for subclass in kind.__subclasses__():
        yield from subclasses(subclass)


def _call_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return inspect.getattr_static(type(owner), name).__get__(owner)(*args, **kwargs)


class Patches:
    """A set of wrapped methods, on instances, classes or modules."""

    made = 0  # how many wrappers all sets have made

    def __init__(self) -> None:
        self._wrappers: dict[tuple[int, str], _Wrapper] = {}

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route calls of `owner.name` through `around(original, *args, **kwargs)`, once."""
        if (id(owner), name) not in self._wrappers:
            wrapper = self._wrappers[id(owner), name] = _Wrapper(owner, name, around)
            setattr(owner, name, wrapper)
            Patches.made += 1

    def remove(self) -> None:
        for key in reversed(list(self._wrappers)):
            self._wrappers[key].remove()
            del self._wrappers[key]
