"""Reports the scenarios of `model_cases`, which one child process runs for each IR."""

import pytest

from tests.static import harness


@pytest.fixture(scope="module", params=harness.IRS)
def results(request, tmp_path_factory):
    return harness.outcomes("model_cases", request.param, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("scenario", harness.scenarios("model_cases"))
def test_scenario(results, scenario):
    harness.verify(results, scenario)


def test_the_process_ends_cleanly(results):
    assert results[1].returncode == 0, results[1].stderr[-4000:]
