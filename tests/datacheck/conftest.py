import pytest

from hapi_probe.datacheck import checker


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    """What a quick check covers must not depend on how busy the machine is."""
    monkeypatch.setattr(checker, "QUICK_SECONDS", 30)
