"""Report backward passes, loss scaling and optimizer calls to subscribers.

These are the only patches of those methods. They are set on the classes, so they also see
optimizers that were not given to the Probe. Each method has one wrapper for all subscribers, which
is removed when the last one unsubscribes.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import paddle
from paddle.amp.grad_scaler import AmpScaler
from paddle.optimizer import Optimizer

from hapi_probe.bridge import nested
from hapi_probe.bridge.patch import Patches, subclasses
from hapi_probe.common.interrupts import signals_held


class Subscriber(Protocol):
    """Receives the training events of the thread whose identifier is in `thread`."""

    thread: int | None
    wants_clearing: bool  # True while it wants `on_gradients_cleared`

    def loss_scaled(self, scaler: AmpScaler, loss: paddle.Tensor) -> None: ...

    def before_backward(self, roots: list[paddle.Tensor]) -> None: ...

    def on_event(self, event: str, *args: Any) -> None:
        """Handle any other event. `event` is the name of a method of `StepListener`."""


class _ThreadState(threading.local):
    """The per-thread state of the wrappers. `running` holds the wrapped calls in progress."""

    isolation = 0  # the depth of `isolated_run` blocks, inside which there are no events
    holds_signals = False  # a gradient hook of ours may fire in the next backward pass

    def __init__(self) -> None:
        self.running: set[tuple[str, int]] = set()


here = _ThreadState()
_subscribers: list[Subscriber] = []
# Functions called before each event, with its kind and its losses. They may change the subscribers.
preparers: list[Callable[[str, Sequence[Any]], None]] = []
_patches = Patches()
_lock = threading.RLock()
_wants_clearing = operator.attrgetter("wants_clearing")


def subscribe(subscriber: Subscriber, optimizers: Iterable[Any], *, clearing: bool) -> None:
    """Start sending events to `subscriber`. With `clearing`, also watch `clear_grad`.

    Paddle's optimizer classes are always wrapped. `optimizers` adds those of any other class.
    """
    owners = [
        *subclasses(Optimizer),
        *(o for each in optimizers for o in (each, *type(each).mro())),
    ]
    wanted: list[tuple[Any, str, Callable[..., Any]]] = [
        (paddle.Tensor, "backward", _backward),
        (paddle.autograd, "backward", _backward),
        (AmpScaler, "scale", _scale),
    ]
    methods: dict[str, Callable[..., Any]] = {
        "step": _update,
        "minimize": _update,
    }  # hapi calls only `minimize`
    if clearing:
        methods["clear_grad"] = _clear
        names = {"clear_gradients", "zero_grad"} & vars(paddle.nn.Layer).keys()
        wanted += [(paddle.nn.Layer, name, _clear) for name in names]
    for owner in owners:
        for name in methods.keys() & getattr(owner, "__dict__", ()):
            bound = functools.partial(_of_instance, methods[name], owner)
            wanted.append((owner, name, methods[name] if isinstance(owner, type) else bound))
    with _lock:
        _subscribers.append(subscriber)
        for owner, name, around in wanted:
            _patches.wrap(owner, name, around)


def unsubscribe(subscriber: Subscriber) -> None:
    with _lock:
        if subscriber in _subscribers:
            _subscribers.remove(subscriber)
        if not _subscribers:
            _patches.remove()


def around_work_by_hand(
    patches: Patches,
    on_grad: Callable[[list[Any], list[Any], bool], None],
    on_weight_set: Callable[[], None],
) -> None:
    """Call `on_grad(outputs, inputs, create_graph)` before `paddle.grad` runs eagerly.

    Call `on_weight_set` before `set_value` gives a layer's weight new values, as loading does.
    """

    def grad(run: Any, outputs: Any, inputs: Any, given: Any, keeps: Any, *rest: Any) -> Any:
        if not here.running:
            on_grad(outputs, inputs, rest[0])
        return run(outputs, inputs, given, keeps, *rest)

    def set_value(run: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) is not paddle.Tensor and not here.running:
            on_weight_set()
        return run(tensor, *args, **kwargs)

    patches.wrap(paddle.base.core.eager, "run_partial_grad", grad)
    patches.wrap(paddle.Tensor, "set_value", set_value)


def is_inside_update() -> bool:
    """Return True while an optimizer's `step` runs, in which LBFGS calls the user's closure."""
    return any(kind == "update" for kind, _ in here.running)


def _audience(key: tuple[str, int], losses: Sequence[Any] = ()) -> list[Subscriber]:
    """Return this thread's subscribers, or none for a nested call such as `super().step()`.

    Recompute's inner backward pass is also nested. Static mode and `isolated_run` have no events.
    """
    if here.isolation or key in here.running or not paddle.in_dynamic_mode():
        return []
    for prepare in preparers[:]:
        prepare(key[0], losses)
    thread = threading.get_ident()
    return [subscriber for subscriber in _subscribers if subscriber.thread == thread]


def _run(key: tuple[str, int], method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        here.running.add(key)
        returned = method(*args, **kwargs)
        here.running.discard(key)
    except BaseException:  # not `finally`: Ctrl-C there would disable this event permanently
        here.running.discard(key)
        raise
    return returned


def _backward(backward: Any, *args: Any, **kwargs: Any) -> Any:
    roots = nested.as_list(args[0] if args else kwargs.get("tensors"))
    if not (audience := _audience(key := ("backward", 0), roots)):
        return backward(*args, **kwargs)
    for subscriber in audience:
        subscriber.before_backward(roots)
    if here.holds_signals:
        # Paddle turns what a hook raises, Ctrl-C included, into an error of its own.
        with signals_held():
            returned = _run(key, backward, args, kwargs)
    else:
        returned = _run(key, backward, args, kwargs)
    for subscriber in audience:
        subscriber.on_event("on_after_backward")
    return returned


def _scale(scale: Any, scaler: Any, var: Any) -> Any:
    scaled = scale(scaler, var)
    if scaler._enable and isinstance(var, paddle.Tensor):
        for subscriber in _audience(("scale", 0), [var]):
            subscriber.loss_scaled(scaler, var)
    return scaled


def _update(update: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = args[0]
    if not (audience := _audience(key := ("update", id(optimizer)))):
        return update(*args, **kwargs)
    for subscriber in audience:
        subscriber.on_event("on_before_update", optimizer)
    returned = _run(key, update, args, kwargs)
    for subscriber in audience:
        subscriber.on_event("on_after_update", optimizer)
    return returned


def _clear(clear: Any, *args: Any, **kwargs: Any) -> Any:
    is_wanted = any(map(_wants_clearing, _subscribers))
    if not (is_wanted and (audience := _audience(key := ("clear", id(args[0]))))):
        return clear(*args, **kwargs)
    returned = _run(key, clear, args, kwargs)
    for subscriber in audience:
        subscriber.on_event("on_gradients_cleared", args[0])
    return returned


def _of_instance(around: Any, owner: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `around` for a method that is set on the optimizer instance, and so gets no `self`."""
    return around(lambda _, *given, **named: method(*given, **named), owner, *args, **kwargs)
