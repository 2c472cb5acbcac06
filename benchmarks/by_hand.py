"""What people write without a Probe: hooks, `zarr.append` and `add_histogram`."""

from __future__ import annotations

import functools
from typing import Any

import paddle
import zarr
from visualdl import LogWriter


class ByHand(paddle.callbacks.Callback):
    def __init__(self, out: str, every: int) -> None:
        super().__init__()
        self.out, self.every, self.step = out, every, 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.group = zarr.open_group(f"{self.out}/store", mode="w")
        self.log = LogWriter(f"{self.out}/logs")
        self.arrays: dict[str, zarr.Array] = {}
        self.hooks = [
            layer.register_forward_post_hook(functools.partial(self.keep, name))
            for name, layer in self.model.network.named_sublayers()
            if not layer.sublayers()
        ]

    def keep(self, name: str, layer: Any, inputs: Any, output: Any) -> None:
        if self.step % self.every == 0:
            values = output.numpy()
            if name not in self.arrays:
                self.arrays[name] = self.group.create_array(
                    name, shape=(0, *values.shape[1:]), chunks=values.shape, dtype=values.dtype
                )
            self.arrays[name].append(values)
            self.log.add_histogram(name, values, self.step, buckets=64)

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        self.log.add_scalar("loss", logs["loss"][0], self.step)
        self.log.add_scalar("acc", logs["acc"], self.step)
        self.step += 1

    def on_train_end(self, logs: Any = None) -> None:
        for hook in self.hooks:
            hook.remove()
        self.log.close()
