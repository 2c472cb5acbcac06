"""Bring many tensors from a device with one copy, and so with one synchronisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors


class Transfer:
    def __init__(self) -> None:
        self._waiting: list[tuple[Any, Callable[[np.ndarray], None]]] = []

    def add(self, tensor: Any, deliver: Callable[[np.ndarray], None]) -> None:
        """Call `deliver` with the tensor's values: now if that is free, and else in `run`."""
        if tensors.on_host(tensor) or 0 in tensor.shape:
            deliver(tensors.to_numpy(tensor))
        else:
            self._waiting.append((tensor, deliver))

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        """Have each one-element tensor among the values replaced by its float."""
        for name, value in metrics.items():
            if isinstance(value, paddle.Tensor):
                self.add(value, functools.partial(_set_metric, metrics, name))

    def run(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        # The widest types first, so that each array starts aligned.
        waiting.sort(key=lambda item: -item[0].element_size())
        with tensors.aside():
            packed = paddle.concat([_as_bytes(tensor) for tensor, _ in waiting])
            content = packed._copy_to(paddle.CPUPlace(), True).numpy()
        start = 0
        for tensor, deliver in waiting:
            stop = start + math.prod(tensor.shape) * tensor.element_size()
            name = tensors.dtype_name(tensor)
            if name == "bfloat16":
                values = tensors.from_bfloat16(content[start:stop].view(np.uint16))
            else:
                values = content[start:stop].view(name)
            deliver(values.reshape(tensor.shape))
            start = stop


def _as_bytes(tensor: Any) -> Any:
    return paddle.view(tensor.reshape([-1]).contiguous(), "uint8")


def _set_metric(metrics: dict[str, Any], name: str, value: np.ndarray) -> None:
    metrics[name] = float(value.item())
