import collections
import types

import pytest

from hapi_probe.cli import main
from hapi_probe.errors import DEBUG_VARIABLE

Outcome = collections.namedtuple("Outcome", "status out err")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process."""

    def call(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.delenv(DEBUG_VARIABLE)  # or an error is a traceback, and not a user's one line
            status = main(list(map(str, arguments)))
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def refused(cli):
    """Runs a wrong call, and returns the one line that it gets."""

    def call(*arguments):
        status, out, err = cli(*arguments)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert "may be damaged" not in err
        return err

    return call


@pytest.fixture(scope="session")
def lenet(tmp_path_factory):
    from tests.cli import runs  # here, since it imports Paddle

    path = tmp_path_factory.mktemp("runs") / "lenet"
    model, test = runs.lenet(path)
    return types.SimpleNamespace(path=path, model=model, test=test)
