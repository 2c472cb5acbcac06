"""The random generators at one moment: cheap to take, and storable as plain arrays."""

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
# NumPy's MT19937 is 624 words and a position.
_NUMPY_BYTES = 625 * 4
_cpu_generator = paddle.base.core.default_cpu_generator
_numpy_bits = np.random.get_bit_generator  # type: ignore[attr-defined]


class RngState(NamedTuple):
    """What a forward pass is about to draw from."""

    python: Any
    numpy: bytes
    cpu: Any
    device: Any

    @classmethod
    def now(cls, on_device: bool, on_host: bool = True) -> RngState:
        """Python's and NumPy's generators are taken only with `on_host`."""
        python, key = None, b""
        if on_host:
            python = random.getstate()
            # np.random.get_state() would cost more than the rest of the health check together.
            if type(bits := _numpy_bits()) is np.random.MT19937:
                key = ctypes.string_at(bits.ctypes.state_address, _NUMPY_BYTES)
        device = paddle.get_rng_state() if on_device else None
        return cls(python, key, _cpu_generator().get_state(), device)

    def restore(self) -> None:
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy and type(_numpy_bits()) is np.random.MT19937:
            words = np.frombuffer(self.numpy, np.uint32)
            position = min(int(words[-1]), len(words) - 1)
            np.random.set_state(("MT19937", words[:-1], position, 0, 0.0))
        _cpu_generator().set_state(self.cpu)
        if self.device is not None:
            paddle.set_rng_state(self.device)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        arrays["cpu"] = np.array([self.cpu.current_seed(), *_engine(self.cpu)], np.uint64)
        if self.python is not None:
            arrays["python"] = np.array(self.python[1], np.uint32)
        if self.numpy:
            arrays["numpy"] = np.frombuffer(self.numpy, np.uint32)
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
        python = device = None
        if "python" in arrays:
            python = random.getstate()[0], tuple(arrays["python"].tolist()), None
        if "device" in arrays and paddle.get_device() != "cpu":
            own_seed, offset = arrays["device"].tolist()
            device = [_state_like(s, own_seed, offset, engine) for s in paddle.get_rng_state()]
        return cls(
            python,
            arrays["numpy"].tobytes() if "numpy" in arrays else b"",
            _state_like(_cpu_generator().get_state(), seed, 0, engine),
            device,
        )


def may_draw_on_host(network: Any) -> bool:
    """Paddle's own layers draw from Paddle's generators alone."""
    layers = network.sublayers(include_self=True)
    return not all(type(layer).__module__.startswith("paddle.") for layer in layers)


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
