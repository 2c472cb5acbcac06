from pathlib import Path

import pytest

from tests import support


@pytest.mark.slow
def test_the_example_records_then_passes_and_catches_a_changed_layer():
    source = (support.ROOT / "examples" / "test_model_guard.py").read_text()
    Path("test_first.py").write_text(source)
    Path("test_second.py").write_text(source)
    Path("test_third.py").write_text(source.replace("nn.ReLU()", "nn.GELU()"))
    script = "import pytest; pytest.main(['-q', '-rfs', '-p', 'no:cacheprovider', '.'])"
    out = support.run_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="").stdout
    assert "1 failed, 4 passed, 1 skipped" in out, out
    assert "FAILED test_third.py" in out and "part at eval step 0, in layer 1" in out
