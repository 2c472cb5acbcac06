"""Bring many tensors from a device with one synchronisation."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors


class Transfer:
    """Copies to the host that are begun one by one, and waited for together."""

    def __init__(self) -> None:
        self._places: dict[str, Any] = {}
        self._waiting: list[tuple[Any, Callable[[np.ndarray], None]]] = []

    def add(self, tensor: Any, deliver: Callable[[np.ndarray], None]) -> None:
        """Call `deliver` with the tensor's values: now if that is free, and else in `run`.

        The copy takes its turn among the device's operations, so the tensor may change or go.
        """
        if tensors.on_host(tensor) or 0 in tensor.shape:
            deliver(tensors.to_numpy(tensor))
        else:
            self._places[str(tensor.place)] = tensor.place
            self._waiting.append((tensor.detach()._copy_to(_host_place(tensor), False), deliver))

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        """Have each one-element tensor among the values replaced by its float."""
        for name, value in metrics.items():
            if isinstance(value, paddle.Tensor):
                self.add(value, functools.partial(_set_metric, metrics, name))

    def run(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        while self._places:
            paddle.device.synchronize(_device_name(self._places.popitem()[1]))
        with tensors.no_grad_eager(), np.errstate(all="ignore"):
            for copy, deliver in waiting:
                deliver(tensors.to_numpy(copy))


class DeviceQueue:
    """Values that stay on a device until something has to wait for it anyway.

    Holding them runs nothing there. Each is a function that adds its tensors to a `Transfer`.
    """

    def __init__(self) -> None:
        self.waiting: collections.deque[Callable[[Transfer], None]] = collections.deque()

    def send_with(self, transfer: Transfer) -> None:
        while self.waiting:
            self.waiting.popleft()(transfer)

    def fetch(self) -> None:
        """Wait for the device now, if any value is on it."""
        self.send_with(transfer := Transfer())
        transfer.run()


def _host_place(tensor: Any) -> Any:
    # CUDA copies in the background only into pinned memory.
    return paddle.CUDAPinnedPlace() if tensor.place.is_gpu_place() else paddle.CPUPlace()


def _device_name(place: Any) -> str:
    return str(place).removeprefix("Place(").removesuffix(")")


def _set_metric(metrics: dict[str, Any], name: str, value: np.ndarray) -> None:
    metrics[name] = float(value.item())
