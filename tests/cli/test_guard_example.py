from pathlib import Path

import pytest

from tests import support


@pytest.mark.slow
def test_the_example_records_then_passes_and_catches_a_changed_layer_and_a_doubled_softmax():
    source = (support.ROOT / "examples" / "test_model_guard.py").read_text()
    Path("test_first.py").write_text(source)
    Path("test_second.py").write_text(source)
    Path("test_third.py").write_text(source.replace("nn.ReLU()", "nn.GELU()"))
    Path("test_twice.py").write_text(source.replace("(16, 3))", "(16, 3), nn.Softmax())"))
    script = "import pytest; pytest.main(['-q', '-rfs', '-p', 'no:cacheprovider', '.'])"
    out = support.run_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="").stdout
    assert "4 failed, 19 passed, 1 skipped" in out, out
    assert "FAILED test_twice.py::test_one_batch" in out and "test_twice.py::test_a_short" in out
    assert "FAILED test_third.py" in out and "part at eval step 0, in layer 1" in out
