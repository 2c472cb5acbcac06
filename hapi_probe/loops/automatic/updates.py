"""Notice two kinds of update that the session's listeners miss.

`WatchedWeight` finds an update made without an optimizer. `LateUpdate` finds the end of an
optimizer's update that began before the session opened.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import layers, tensors
from hapi_probe.loops.automatic.networks import BareTensors


def weights_of(network: paddle.nn.Layer) -> list[Any]:
    if isinstance(network, BareTensors):
        return [each for reference in network.weights if (each := reference()) is not None]
    return list(layers.named_parameters(network).values())


class WatchedWeight:
    """Keeps a copy of one small weight that has a gradient, to detect when it changes."""

    def __init__(self) -> None:
        self.watched: tuple[Callable[[], Any], Any] | None = None  # held weakly, with its values
        self.is_in_doubt = False  # its gradient may only be measured, as for pruning

    def watch(self, moving: Sequence[Any], *, is_in_doubt: bool) -> None:
        """Choose one of the weights that have a gradient, unless one is being watched."""
        if self.watched is None and moving:
            smallest = min(reversed(moving), key=lambda weight: math.prod(weight.shape))
            self.watched = weakref.ref(smallest), tensors.to_numpy(smallest)
            self.is_in_doubt = is_in_doubt

    def has_moved(self) -> bool:
        if self.watched is None or (weight := self.watched[0]()) is None:
            self.watched = None
            return False
        return not np.array_equal(tensors.to_numpy(weight), self.watched[1], equal_nan=True)


class LateUpdate:
    """A subscriber to `bridge.training`, for an optimizer that runs a step inside its own update.

    LBFGS does so. The session opens in the middle of the first such update and is not notified of
    its end, so this calls `on_late_update`. `is_alone` returns True while no session is open.
    """

    wants_clearing = False

    def __init__(self, is_alone: Callable[[], bool], on_late_update: Callable[[Any], None]) -> None:
        self._is_alone, self._on_late_update = is_alone, on_late_update
        self.thread: int | None = threading.get_ident()
        self._began_alone = False

    def loss_scaled(self, scaler: Any, loss: Any) -> None: ...

    def before_backward(self, roots: Any) -> None: ...

    def on_event(self, event: str, *args: Any) -> None:
        if event == "on_before_update":
            self._began_alone = self._is_alone()
        elif event == "on_after_update" and self._began_alone and not self._is_alone():
            self._on_late_update(*args)
