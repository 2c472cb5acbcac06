"""The random generators at one moment, which can be restored and stored as plain arrays."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from hapi_probe.errors import UnsupportedError

# Paddle's CPU engine is a std::mt19937_64, which prints its words and then its position in them.
_ENGINE_WORDS = 312
_cpu_generator = paddle.base.core.default_cpu_generator


class RngState(NamedTuple):
    """The state of the global generators: Python's, NumPy's, and Paddle's on CPU and device."""

    python: Any
    numpy: Any
    cpu: Any
    device: Any

    @classmethod
    def now(cls, on_host: bool = True) -> RngState:
        """Python's and NumPy's generators, which are slow to read, are taken only `on_host`."""
        python, numpy = (random.getstate(), np.random.get_state(False)) if on_host else (None, None)
        device = None if paddle.get_device() == "cpu" else paddle.get_rng_state()
        return cls(python, numpy, _cpu_generator().get_state(), device)

    def restore(self) -> None:
        if self.python is not None:
            random.setstate(self.python)
        current = type(np.random.get_bit_generator()).__name__  # type: ignore[attr-defined]
        if self.numpy is not None and self.numpy["bit_generator"] == current:
            np.random.set_state(self.numpy)
        if self.cpu is not None:
            _cpu_generator().set_state(self.cpu)
        if self.device is not None:
            paddle.set_rng_state(self.device)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        arrays["cpu"] = np.array([self.cpu.current_seed(), *_engine(self.cpu)], np.uint64)
        # Both make normal numbers in pairs, and keep the second for the next call.
        if self.python is not None:
            arrays["python"] = np.array(self.python[1], np.uint32)
            if self.python[2] is not None:
                arrays["python_gauss"] = np.array([self.python[2]])
        if self.numpy is not None and self.numpy["bit_generator"] == "MT19937":
            state = self.numpy["state"]
            arrays["numpy"] = np.append(state["key"], np.uint32(state["pos"]))
            if self.numpy["has_gauss"]:
                arrays["numpy_gauss"] = np.array([self.numpy["gauss"]])
        if self.device:
            # A device draws from a seed and an offset alone.
            own = self.device[_device_number(len(self.device))]
            arrays["device"] = np.array(own.__getstate__()[1:3], np.uint64)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> RngState:
        seed, *engine = arrays["cpu"].tolist()
        if len(engine) != _ENGINE_WORDS + 1 or engine[-1] > _ENGINE_WORDS:
            raise ValueError("the saved random state is damaged")
        python = numpy = device = None
        if "python" in arrays:
            gauss = arrays["python_gauss"].item() if "python_gauss" in arrays else None
            python = random.getstate()[0], tuple(arrays["python"].tolist()), gauss
        if "numpy" in arrays:
            *key, position = arrays["numpy"].tolist()
            numpy = {
                "bit_generator": "MT19937",
                "state": {"key": np.array(key, np.uint32), "pos": min(position, len(key))},
                "has_gauss": int("numpy_gauss" in arrays),
                "gauss": arrays.get("numpy_gauss", np.zeros(1)).item(),
            }
        if "device" in arrays and paddle.get_device() != "cpu":
            own_seed, offset = arrays["device"].tolist()
            device = [_state_like(s, own_seed, offset, engine) for s in paddle.get_rng_state()]
        return cls(
            python, numpy, _state_like(_cpu_generator().get_state(), seed, 0, engine), device
        )


def _device_number(count: int) -> int:
    number = paddle.get_device().rpartition(":")[2]
    return int(number) % count if number.isdigit() else 0


def _engine(state: Any) -> list[int]:
    return [int(word) for word in str(state).split()[-_ENGINE_WORDS - 1 :]]


def _state_like(model: Any, seed: int, offset: int, engine: list[int]) -> Any:
    place, _, _, *holds_engine = model.__getstate__()
    printed = [list(" ".join(map(str, engine)).encode())] if holds_engine else []
    kind: Any = type(model)
    state = kind.__new__(kind)
    state.__setstate__((place, seed, offset, *printed))
    if not holds_engine:
        _write_engine(state, (place % 2**64, seed, offset), engine)
    return state


def _write_engine(state: Any, head: tuple[int, int, int], engine: list[int]) -> None:
    """Paddle 2.6 prints the engine but has no way to set it, so it is written in place.

    The memory is changed only if it holds exactly what the object says of itself.
    """
    address = ctypes.c_void_p.from_address(id(state) + object.__basicsize__).value or 0
    memory: Any = (ctypes.c_uint64 * (len(head) + len(engine))).from_address(address)
    if not address or memory[:3] != list(head) or memory[3:] != _engine(state):
        raise UnsupportedError(
            f"This build of Paddle {paddle.__version__} cannot restore a saved random state. "
            "Replay the step with Paddle 3."
        )
    memory[3:] = engine
