"""Tensors as NumPy sees them."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

LARGE_VALUES = 65_536
_TENSORS = (paddle.Tensor, np.ndarray)
_NO_AMP = paddle.base.core.AmpLevel.O0
_NUMPY_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "bfloat16"}
# What a loader gives in static mode.
_STATIC_TENSOR: Any = getattr(paddle.base.core, "DenseTensor", None) or paddle.base.core.LoDTensor


def is_tensor(value: Any) -> bool:
    return isinstance(value, _TENSORS)


def parts(value: Any, name: str = "", leaf: Any = is_tensor) -> Iterator[tuple[str, Any]]:
    """The tensors in a nested value, named `name:0`, `name:1:0`, `name:logits`."""
    if leaf(value):
        yield name, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value))
    for key, item in items:
        yield from parts(item, f"{name}:{key}", leaf)


def first_length(value: Any) -> int | None:
    """The length of the first tensor that has one, which is how hapi finds the batch size."""
    if type(value) is list and value and is_tensor(value[0]) and (shape := value[0].shape):
        return shape[0]
    found = parts(value, leaf=lambda item: is_tensor(item) or isinstance(item, _STATIC_TENSOR))
    shapes = (t.shape() if isinstance(t, _STATIC_TENSOR) else t.shape for _, t in found)
    return next((shape[0] for shape in shapes if len(shape)), None)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    name = str(dtype).rpartition(".")[2].lower()
    return _NUMPY_NAMES.get(name, name)


def dtype_name(tensor: Any) -> str:
    return _dtype_name(tensor.dtype)


def has_values(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return tensor.dtype.kind in "biufc"
    return tensor is not None and (tensor._is_initialized() or 0 in tensor.shape)


def on_host(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray) or not tensor._is_initialized():
        return True
    place = tensor.place
    return bool(place.is_cpu_place() or place.is_cuda_pinned_place())


def dense(tensor: Any) -> Any:
    """The tensor itself, or the dense form of a sparse one or of a sparse gradient."""
    if isinstance(tensor, np.ndarray):
        return tensor
    if tensor.is_selected_rows():
        selected = tensor.get_selected_rows()
        rows = np.array(selected.get_tensor())
        summed = np.zeros((selected.height(), *rows.shape[1:]), rows.dtype)
        np.add.at(summed, selected.rows(), rows)
        return summed
    return tensor.to_dense() if tensor.is_sparse() else tensor


def to_numpy(tensor: Any) -> np.ndarray:
    """A copy on the host. Types that NumPy lacks become float32, which holds them exactly."""
    if isinstance(tensor, np.ndarray):
        return tensor.copy()
    if 0 in tensor.shape:
        return np.empty(tensor.shape, numpy_dtype(dtype_name(tensor)))
    array = tensor.numpy()
    if array.itemsize > 2:
        return array
    name = dtype_name(tensor)
    if name == "bfloat16":
        return from_bfloat16(array)
    return tensor.astype("float32").numpy() if name.startswith("float8") else array


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype("float32" if name.startswith(("bfloat", "float8")) else name)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def peek(tensor: Any) -> np.ndarray:
    """A host tensor's values, without a copy if it is large: use them at once, and never write."""
    if isinstance(tensor, np.ndarray):
        return tensor
    size = math.prod(tensor.shape)
    if size < LARGE_VALUES or dtype_name(tensor) != "float32" or not tensor.is_contiguous():
        return to_numpy(tensor)
    memory = (ctypes.c_float * size).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), np.float32).reshape(tensor.shape)


def snapshot(tensor: Any) -> Any:
    """A copy where the tensor is, outside autograd, that later in-place operations leave alone."""
    return tensor.copy() if isinstance(tensor, np.ndarray) else tensor.detach().clone()


@contextlib.contextmanager
def no_grad_eager() -> Iterator[None]:
    """For the Probe's own operations: eager even in a static program, no autograd, no AMP."""
    with contextlib.ExitStack() as stack:
        if not paddle.in_dynamic_mode():
            stack.enter_context(paddle.base.dygraph.guard())
        stack.enter_context(paddle.no_grad())
        if paddle.base.framework._dygraph_tracer()._amp_level != _NO_AMP:  # else a slow no-op
            stack.enter_context(paddle.amp.auto_cast(enable=False))
        yield
