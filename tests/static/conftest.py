import paddle
import pytest

from tests.static.graphs import fresh


@pytest.fixture(autouse=True)
def _in_static_mode():
    paddle.enable_static()
    try:
        with fresh():
            yield
    finally:
        paddle.disable_static()
