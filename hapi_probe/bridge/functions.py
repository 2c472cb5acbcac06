"""Notice calls of Paddle's functions, and say which layer or line of the user's made them."""

from __future__ import annotations

import functools
import inspect
import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer

from hapi_probe.bridge.patch import Patches, caller_of_wrappers
from hapi_probe.bridge.training import here
from hapi_probe.bridge.watcher import compiles
from hapi_probe.errors import OUTSIDE_ERRORS, OnFault, best_effort
from hapi_probe.privacy import is_installed, masked, relative

Target = tuple[Any, str]  # a module or a class, and the name of its function
_ALIASES = {"dim": "axis", "target": "label", "dropout_p": "p"}
# A script often takes a loss before any wrapper is there, as in `loss = F.cross_entropy`. These
# functions are noticed by their operations, which are looked up on each call. For each operation:
# the function that it stands for, its arguments, and the place of the result among its outputs.
_OPERATIONS = {
    "cross_entropy_with_softmax": (
        "cross_entropy",
        "x label soft_label use_softmax _ ignore_index axis",
        1,
    ),
    "nll_loss": ("nll_loss", "x label weight ignore_index reduction", 0),
    "sigmoid_cross_entropy_with_logits": ("binary_cross_entropy_with_logits", "x label", 0),
    "bce_loss": ("binary_cross_entropy", "x label", 0),
    "softmax": ("softmax", "x axis", 0),
    "log_softmax": ("log_softmax", "x axis", 0),
}
_OPTIONS = ("weight", "pos_weight", "reduction")
_DECORATORS = ("paddle.utils.", "paddle.base.wrapped_decorator", "decorator")
_NOT_USERS = {"paddle", "hapi_probe", "numpy", "PIL", "decorator", *sys.stdlib_module_names}


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        code = masked(linecache.getline(self.file, self.number).strip())
        return f"{relative(self.file)}, line {self.number}" + (f" (`{code[:120]}`)" if code else "")


class FunctionCall(NamedTuple):
    """A call that has returned. It holds tensors and a frame, so it is not to be kept."""

    name: str
    first: Any  # the first argument
    given: dict[str, Any]  # the arguments that the caller gave, by name
    result: Any
    caller: FrameType


def is_users(frame: FrameType) -> bool:
    return _package_of(frame) not in _NOT_USERS


def line_of(frame: FrameType | None, *, direct: bool = False) -> Line | None:
    """The innermost line of the user's from this frame outwards; with `direct`, this one only."""
    while frame is not None and not is_users(frame):
        frame = None if direct else frame.f_back
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


def line_of_error(error: BaseException) -> Line | None:
    """Return the innermost line of the user's on the exception's traceback.

    If all of that code is installed, as a suite is, this is the line of the outermost package.
    """
    frames = [(f, number) for f, number in traceback.walk_tb(error.__traceback__) if is_users(f)]
    own = [one for one in frames if not is_installed(one[0].f_code.co_filename)]
    own = own or [one for one in frames if _package_of(one[0]) == _package_of(frames[0][0])]
    return Line(own[-1][0].f_code.co_filename, own[-1][1]) if own else None


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def layer_of(frame: FrameType | None) -> Layer | None:
    """The innermost layer whose `forward` is running."""
    while frame is not None:
        code = frame.f_code
        is_forward = code.co_name == "forward" and code.co_varnames[:1] == ("self",)
        if is_forward and isinstance(layer := frame.f_locals.get("self"), Layer):
            return layer
        frame = frame.f_back
    return None


def targets(owner: Any, names: str) -> list[Target]:
    """Those of the names, separated by spaces, that this version of Paddle has."""
    return [(owner, name) for name in names.split() if hasattr(owner, name)]


def operations(names: str) -> list[tuple[Any, str, str]]:
    """As `with_imports`, for the functions that are noticed by their operations."""
    wanted = names.split()
    return [(paddle._C_ops, op, op) for op, (name, *_) in _OPERATIONS.items() if name in wanted]


def with_imports(wanted: Sequence[Target], modules: Iterable[Any]) -> list[tuple[Any, str, str]]:
    """Each as (owner, attribute, name), also under the names that these modules imported it by."""
    names = {id(getattr(owner, name)): name for owner, name in wanted}
    found = [(owner, name, name) for owner, name in wanted]
    for module in modules:
        held = list(vars(module).items())
        found += [(module, key, names[id(value)]) for key, value in held if id(value) in names]
    return found


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except ValueError:  # written in C++
        return ()


def _of_function(
    name: str,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    caller: FrameType,
) -> FunctionCall:
    function = inspect.unwrap(function, stop=inspect.ismethod)
    names = _parameter_names(inspect.unwrap(getattr(function, "__func__", function)))
    names = names[1:] if inspect.ismethod(function) else names
    given = dict(zip(names, args, strict=False)) | kwargs
    given |= {"self": function.__self__} if inspect.ismethod(function) else {}
    given |= {_ALIASES[key]: value for key, value in given.items() if key in _ALIASES}
    return FunctionCall(name, next(iter((*args, *kwargs.values())), None), given, result, caller)


def _of_operation(operation: str, args: tuple[Any, ...], result: Any, caller: Any) -> FunctionCall:
    name, names, place = _OPERATIONS[operation]
    given = {"reduction": "none"}
    if caller.f_code.co_name == name and not is_users(caller):
        given = {key: value for key, value in caller.f_locals.items() if key in _OPTIONS}
        caller = caller.f_back
        while caller.f_back and str(caller.f_globals.get("__name__")).startswith(_DECORATORS):
            caller = caller.f_back
    given |= dict(zip(names.split(), args, strict=False))
    result = result[place] if isinstance(result, tuple | list) else result
    return FunctionCall(name, args[0] if args else None, given, result, caller)


class FunctionCalls:
    """Tells `on_call` of this thread's calls of some functions, between `start` and `stop`.

    Compiled code must meet no wrapper, so `around_compiled` is given each call of such code to run.
    """

    def __init__(
        self,
        on_call: Callable[[FunctionCall], None],
        around_compiled: Callable[[Callable[[], Any]], Any],
        on_fault: OnFault,
    ) -> None:
        self._on_fault = on_fault
        self._on_call, self._around_compiled = on_call, around_compiled
        self._patches = Patches()
        self._home: tuple[int, int] | None = None

    def start(self, wanted: Iterable[tuple[Any, str, str]]) -> None:
        self._home = threading.get_ident(), here.isolation
        self._patches.wrap(StaticFunction, "__call__", self._compiled)
        for owner, attribute, name in wanted:
            self._patches.wrap(
                owner, attribute, functools.partial(self._called, name, owner is paddle._C_ops)
            )

    def stop(self) -> None:
        self._home = None
        self._patches.remove()

    def _is_home(self) -> bool:
        return self._home == (threading.get_ident(), here.isolation) and paddle.in_dynamic_mode()

    def _called(
        self, name: str, is_operation: bool, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = function(*args, **kwargs)
        if self._is_home():
            caller = caller_of_wrappers(sys._getframe(1))
            home, self._home = self._home, None  # what `on_call` calls is not the user's doing
            try:
                with best_effort(f"watching {name}", self._on_fault, expected=OUTSIDE_ERRORS):
                    if is_operation:
                        self._on_call(_of_operation(name, args, result, caller))
                    else:
                        self._on_call(_of_function(name, function, args, kwargs, result, caller))
            finally:
                self._home = home
        return result

    def _compiled(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_home() and compiles()):
            return run(*args, **kwargs)
        return self._around_compiled(functools.partial(run, *args, **kwargs))
