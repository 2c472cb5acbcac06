"""Detect each outermost call of any network, without knowing the networks in advance."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import math
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Protocol

import paddle
from paddle.nn import Layer

from hapi_probe.bridge import layers, live
from hapi_probe.bridge.calls import arguments_of, call_of_part, is_running, running_methods
from hapi_probe.bridge.operations import ranges
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.serving import LOADED_LAYERS
from hapi_probe.bridge.watcher import around_compiled, source_of
from hapi_probe.common.lines import stored_names
from hapi_probe.step import Call

# These call a network to measure it or to look inside, and not on a batch of the script's.
_UTILITIES = frozenset(
    (
        *("paddle.hapi.dynamic_flops", "paddle.hapi.model_summary"),
        *("hapi_probe.one_batch.layer_gradients", "hapi_probe.one_batch.layer_outputs"),
    )
)
# Recompute calls layers again from inside a backward pass.
_BACKWARD = frozenset(("backward", "grad"))
_OWN = frozenset((__name__, Patches.__module__))
_SITE_DEPTH, _MOST_ROLES = 12, 4096
# The results of `_note_role` by `id(code)`, since hashing code is slow. Each keeps its code alive.
_roles: dict[int, tuple[bool | None, CodeType]] = {}
_positions: dict[tuple[int, int], int] = {}  # in the source, by `id(code)` and offset
# Where the script makes a call: `id(code)` and the position in it, for the innermost frames.
Site = tuple[tuple[int, int], ...]


@dataclass(eq=False, slots=True)
class OuterCall:
    """A call that the script made, of a network or of a part of it."""

    network: Layer
    call: Call
    site: Site


class OuterListener(Protocol):
    """Receives the calls that `OuterCalls` detects, in the thread that makes them."""

    def follows(self, layer: Layer | None) -> bool:
        """Return True if a call that this thread makes now should be reported."""

    def is_network(self, layer: Layer) -> bool:
        """Return True if `layer` is already known to be a whole network. This must be fast."""

    def network_of(self, layer: Layer) -> Layer | None:
        """Return the network that `layer` is or belongs to, or None to ignore the layer."""

    def serves(self, layer: Layer) -> Callable[..., Any] | None:
        """Return a wrapper for this call of a `jit.load` layer, or None if a step makes it."""

    def on_call(self, outer: OuterCall) -> None: ...

    def on_return(self, call: Call, output: Any) -> None: ...

    def on_other_use(self) -> None:
        """Handle a network call that a utility such as `paddle.summary` is about to make."""

    def on_error(self, error: BaseException) -> None:
        """Handle an error from a network or a loss layer. This may raise a better error."""

    def on_loose_error(self, error: Exception) -> None:
        """Handle an indexing operation's error outside any layer. The script may catch it."""


class _ThreadState(threading.local):
    """Records, for each thread, whether it is inside an outermost call."""

    inside = False


class OuterCalls:
    """Wraps `Layer.__call__` and `to_static` functions until `close`, to find outermost calls.

    `network.forward(x)` and `network.encode(x)` bypass `__call__`. They are found on the stack when
    they call their first sublayer. A line that calls `forward` is intercepted from then on.
    """

    def __init__(self, listener: OuterListener) -> None:
        self._listener, self._here = listener, _ThreadState()
        self._layer_patch, self._patches = Patches(), Patches()
        self._forwards: dict[type, _Forward] = {}
        self._on_stack: Call | None = None  # a running call that no wrapper of ours surrounds
        self._awaited: set[tuple[CodeType, CodeType, int]] = set()
        self._is_open, self._is_compiling = True, False
        self._patch_layers()
        around_compiled(self._patches, self._compiled)

    def close(self) -> None:
        self._is_open = False
        self.end_call()
        self._layer_patch.remove()
        self._patches.remove()
        while self._forwards:
            self._forwards.popitem()[1].remove()

    @property
    def is_inside(self) -> bool:
        return self._here.inside

    def end_call(self) -> None:
        """Treat the call that was found on the stack as finished.

        Its method may still be running: once it runs backward or fetches a batch, its forward pass
        is over.
        """
        self._stop_awaiting()
        if self._on_stack is not None:
            self._on_stack.frame = None
            self._on_stack = None

    def _await_return(self, call: Call) -> None:
        """Remember a call that was found on the stack, and try to capture its return value.

        Only a profile function can see what a running `forward` returns. One is set once for each
        line that calls it.
        """
        self._on_stack, frame = call, call.frame
        if frame is None or frame.f_back is None or frame.f_code.co_name != "forward":
            return
        line = frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno
        if line not in self._awaited and not sys.getprofile():
            self._awaited.add(line)
            sys.setprofile(self._profiled)

    def _profiled(self, frame: FrameType, event: str, output: Any) -> None:
        if event == "return" and (call := self._on_stack) is not None and frame is call.frame:
            if output is None:  # it may have raised, and then counts as running
                return self._stop_awaiting()
            self.end_call()
            self._listener.on_return(call, output)

    def _stop_awaiting(self) -> None:
        if sys.getprofile() == self._profiled:
            sys.setprofile(None)

    def _patch_layers(self) -> None:
        self._layer_patch.wrap(Layer, "__call__", self._called)
        ranges.around_indexing(self._layer_patch, self._indexed)

    def _indexed(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return operation(*args, **kwargs)
        except Exception as error:
            if not self._here.inside and self._is_wanted(None):
                self._listener.on_loose_error(error)
            raise

    def _called(self, run: Any, layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        is_loaded = type(layer) in LOADED_LAYERS and not (self._here.inside or layer.training)
        if is_loaded and paddle.in_dynamic_mode() and (around := self._listener.serves(layer)):
            return around(run, layer, *args, **kwargs)
        if self._here.inside or not self._is_wanted(layer) or live.is_parallel_wrapper(layer):
            return run(layer, *args, **kwargs)
        return self._outermost(functools.partial(run, layer), layer, args, kwargs)

    def _compiled(self, run: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not self._here.inside and self._is_wanted(None)
        if is_outermost and (layer := _layer_behind(function, args)) is not None:
            # Call `function`, not `run`: a step that begins now may want it to run uncompiled.
            is_forward = vars(layer).get("forward") is function
            return self._outermost(function, layer, args, kwargs, partial=not is_forward)
        self._stop_awaiting()
        if self._is_compiling:
            return run(function, *args, **kwargs)
        try:
            self._is_compiling = True
            self._layer_patch.remove()  # the compiler would compile the wrapper too
            return run(function, *args, **kwargs)
        finally:
            self._is_compiling = False
            if self._is_open:
                self._patch_layers()

    def _is_wanted(self, layer: Layer | None) -> bool:
        return paddle.in_dynamic_mode() and self._listener.follows(layer)

    def _outermost(
        self,
        run: Callable[..., Any],
        layer: Layer,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        partial: bool = False,
    ) -> Any:
        here, own = self._here, None
        try:
            here.inside = True
            if self._on_stack is None or not is_running(self._on_stack):
                self.end_call()
                own = Call(layer, args, dict(kwargs), partial, frame=sys._getframe())
                if (outer := self._describe(own)) is not None:
                    self._listener.on_call(outer)
                    if outer.call is not own:
                        self._await_return(outer.call)
                else:  # it may be a wrapper without weights, around a network
                    own, here.inside = None, running_site() is None
            try:
                output = run(*args, **kwargs)
            except BaseException as error:
                self._listener.on_error(error)
                raise
            if own is not None and self._on_stack is None:
                own.frame = None
                self._listener.on_return(own, output)
            elif self._on_stack is not None and self._on_stack.partial:
                self._listener.on_return(self._on_stack, output)  # the last part's output is kept
            return output
        finally:
            here.inside, own, outer = False, None, None  # a call and its frame form a cycle

    def _describe(self, own: Call) -> OuterCall | None:
        """Work out which network the call `own` belongs to. Return None to ignore the call."""
        listener, layer = self._listener, own.layer
        if (site := running_site()) is None:
            if layers.backward_call() is None:
                listener.on_other_use()
            return None
        if listener.is_network(layer):
            return OuterCall(layer, own, site)
        methods = running_methods()
        for frame, owner in reversed(methods):
            if frame.f_code.co_name == "forward" and not _is_called_by_paddle(frame):
                if (network := listener.network_of(owner)) is None:
                    continue
                self._intercept(owner, frame.f_back)
                args, kwargs = arguments_of(frame)
                call = Call(owner, args, kwargs, _has_changed_an_argument(frame), frame=frame)
                return OuterCall(network, call, running_site(frame.f_back) or ())
        if (network := listener.network_of(layer)) is None:
            return None
        method = next((f for f, owner in methods if listener.network_of(owner) is network), None)
        if method is None or 2 * _size(layer) > _size(network):
            return OuterCall(network, own, site) if _size(layer) else None
        return OuterCall(network, call_of_part(own, method), site)

    def _intercept(self, owner: Layer, caller: FrameType | None) -> None:
        """Intercept future calls of `owner.forward` that come from the current line of `caller`."""
        kind = next(kind for kind in type(owner).__mro__ if "forward" in vars(kind))
        if kind not in self._forwards and inspect.isfunction(vars(kind)["forward"]):
            self._forwards[kind] = _Forward(kind, self._forward_called)
        if kind in self._forwards and caller is not None:
            self._forwards[kind].lines.add((caller.f_code, caller.f_lineno))

    def _forward_called(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._here.inside or not self._is_wanted(forward.__self__):
            return forward(*args, **kwargs)
        return self._outermost(forward, forward.__self__, args, kwargs)


class _Forward:
    """A descriptor that replaces a class's `forward`, and wraps only the calls from `lines`.

    Any other access gets the real method, which compilers need.
    """

    def __init__(self, kind: type, around: Callable[..., Any]) -> None:
        self._kind, self._around, self._function = kind, around, vars(kind)["forward"]
        self.__wrapped__ = self._function
        self.lines: set[tuple[CodeType, int]] = set()
        kind.forward = self  # type: ignore[attr-defined]

    def __get__(self, layer: Layer | None, kind: type | None = None) -> Any:
        method, caller = self._function.__get__(layer, kind), sys._getframe(1)
        if layer is None or (caller.f_code, caller.f_lineno) not in self.lines:
            return method
        return functools.partial(self._around, method)

    def remove(self) -> None:
        if vars(self._kind).get("forward") is self:
            self._kind.forward = self._function  # type: ignore[attr-defined]


def running_site(frame: FrameType | None = None) -> Site | None:
    """Return the `Site` of the running call, or None inside a backward pass or a utility."""
    places: list[tuple[int, int]] = []
    frame = frame or sys._getframe(1)
    while frame is not None:
        key = id(frame.f_code)
        if (role := (_roles.get(key) or _note_role(frame))[0]) is None:
            return None
        if role and len(places) < _SITE_DEPTH:
            # Not the offset, which Python moves as it optimises the code.
            places.append((key, _positions.get((key, frame.f_lasti)) or _note_position(frame)))
        frame = frame.f_back
    return tuple(places)


def _note_position(frame: FrameType) -> int:
    """Cache a hash of the running expression's lines and columns: a line may hold two calls."""
    found: Any = (frame.f_lasti,)
    if sys.version_info >= (3, 11):  # earlier versions have no columns, and keep their offsets
        found = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None), ())
    _positions[id(frame.f_code), frame.f_lasti] = position = hash(found)
    return position


def _note_role(frame: FrameType) -> tuple[bool | None, CodeType]:
    """Cache whether the frame's code counts in a `Site`; None for a backward pass or a utility."""
    module, code = frame.f_globals.get("__name__"), frame.f_code
    is_backward = code.co_name in _BACKWARD and str(module).startswith("paddle.")
    # An optimizer calls one closure from several lines.
    is_paddles = _is_paddles_call(frame) or str(module).startswith("paddle.optimizer.")
    is_part = module not in _OWN and not is_paddles
    if len(_roles) > _MOST_ROLES:
        _roles.clear()
        _positions.clear()
    _roles[id(code)] = None if is_backward or module in _UTILITIES else is_part, code
    return _roles[id(code)]


def _is_paddles_call(frame: FrameType) -> bool:
    """Return True for a frame of Paddle's `Layer` module. Those differ on a step with hooks."""
    return frame.f_globals.get("__name__") == Layer.__module__


def _is_called_by_paddle(frame: FrameType) -> bool:
    return frame.f_back is not None and _is_paddles_call(frame.f_back)


def _has_changed_an_argument(frame: FrameType) -> bool:
    """Return True if the running method may have reassigned a parameter, losing its argument."""
    names, star, stars = inspect.getargs(frame.f_code)
    done = itertools.takewhile(lambda i: i.offset < frame.f_lasti, dis.Bytecode(frame.f_code))
    return not {*names, star, stars}.isdisjoint(stored_names(done))


def _size(layer: Layer) -> int:
    return sum(math.prod(p.shape) for p in layers.named_parameters(layer).values())


def _layer_behind(compiled: Any, args: tuple[Any, ...]) -> Layer | None:
    """Return the layer with weights that a compiled function is bound to, is passed, or uses."""
    function = inspect.unwrap(source_of(compiled))
    found = [getattr(function, "__self__", None), *args]
    if inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        found += [*named.nonlocals.values(), *named.globals.values()]
    with_weights = (each for each in found if isinstance(each, Layer) and live.weights_in(each))
    return next(map(layers.unwrapped, with_weights), None)
