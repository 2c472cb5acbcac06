"""A generator's state, in the texts of three C++ libraries."""

import numpy as np
import paddle
import pytest

from hapi_probe.bridge import engine
from hapi_probe.bridge.rng import RngState

pytestmark = [pytest.mark.fast, pytest.mark.compat]

WORDS = tuple(range(10**15, 10**15 + 312))  # of 16 digits, as an address has on Windows
PRINTED = " ".join(map(str, WORDS))


@pytest.mark.parametrize(
    ("text", "position"),
    [
        (f"-1 7 0 {PRINTED} 5", 5),  # libstdc++, Paddle 2.6
        (f"-1 7 0 0x5574b3ae4c00 {PRINTED} 312", 312),
        (f"-1 7 0 {PRINTED} ", 312),  # Microsoft's library and libc++, Paddle 2.6
        (f"-1 7 0 0x600003a1c000 {PRINTED}", 312),
        (f"-1 7 0 0000000001FACB50 {PRINTED} ", 312),
        (f"-1 7 0 0000000001234560 {PRINTED} ", 312),
    ],
    ids=range(6),
)
def test_each_known_text_is_read(text, position):
    assert engine.read(text) == (-1, 7, 0, WORDS, position)


@pytest.mark.parametrize(
    "text",
    ["", "<State at 0x10>", f"-1 7 0 {PRINTED} 313", f"-1 7 0 {PRINTED} {PRINTED}", "-1 7 0 1,024"],
    ids=range(5),
)
def test_any_other_text_is_not_guessed_at(text):
    assert engine.read(text) is None


@pytest.mark.parametrize("way", ["as it can", "in memory"])
@pytest.mark.parametrize("drawn", [0, 1, 2, 156, 311, 312, 313, 1000])
def test_a_built_state_draws_the_same_numbers(drawn, way, monkeypatch):
    if way == "in memory":
        monkeypatch.setattr(engine, "_unpickled", lambda wanted: None)
    paddle.seed(3)
    if drawn:
        paddle.rand([drawn])
    arrays, expected = RngState.now().to_arrays(), paddle.rand([700]).tolist()
    paddle.seed(4)
    state = RngState.from_arrays(arrays)
    state.restore()
    assert state.matches(arrays) and paddle.rand([700]).tolist() == expected


def test_a_state_of_libstdcxx_draws_the_same_everywhere():
    """These are the second to fourth numbers after `paddle.seed(3)`, on Linux."""
    paddle.seed(3)
    paddle.rand([312])
    words = engine.read(RngState.now().cpu).words  # the first 312 that it made
    RngState.from_arrays({"cpu": np.array([3, *words, 1], np.uint64)}).restore()
    np.testing.assert_allclose(paddle.rand([3]).numpy(), [0.65055925, 0.2794044, 0.6146555], 1e-6)


def test_memory_that_is_not_as_expected_is_left_alone(monkeypatch):
    class Foreign:
        """It prints a state, and holds nothing where pybind11 holds an address."""

        __slots__ = ("nothing",)

        def __str__(self):
            return f"-1 7 0 {PRINTED}"

    monkeypatch.setattr(engine, "seeded", lambda seed: Foreign())
    assert engine.build(engine.State(-1, 7, 0, WORDS[::-1])) is None
    with pytest.raises(OSError):
        engine._memory(8, 24)
