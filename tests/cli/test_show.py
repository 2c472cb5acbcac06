import sys
import time

import numpy as np
import paddle
import pytest

from hapi_probe import Probe
from tests import support
from tests.cli import runs

pytestmark = pytest.mark.fast


def test_show_gives_the_layers_as_plain_hooks_saw_them(cli):
    seen = runs.loop("run")
    for step, option in ((5, []), (2, ["--step", 2])):
        shown = runs.strict_json(cli("show", "run", "--json", *option).out)
        assert [layer["name"] for layer in shown["layers"]] == ["0", "1", "2"]
        for layer in shown["layers"]:
            truth = seen[layer["name"]][step]
            assert layer["shape"] == list(truth.shape)
            assert (layer["min"], layer["max"]) == (truth.min(), truth.max())
            assert layer["zero_share"] == (truth == 0).mean()
            assert sum(layer["histogram"]["counts"]) == truth.size
    row = next(line for line in cli("show", "run").out.splitlines() if "ReLU" in line)
    last = seen["1"][5]
    assert "[8, 12]" in row and f"{last.max():.3g}" in row and f"{(last == 0).mean():.0%}" in row
    assert row[-16] == "█"


def test_show_and_ls_agree_with_paddles_own_evaluation(cli, lenet):
    accuracy = lenet.model.evaluate(lenet.test, batch_size=16, verbose=0)["acc"]
    (listed,) = runs.strict_json(cli("ls", lenet.path.parent, "--json").out)
    assert listed["modes"]["eval"]["metrics"]["acc"] == pytest.approx(accuracy)
    line = cli("ls", lenet.path.parent).out.splitlines()[1]
    assert all(part in line for part in ("finished", "8 train, 9 eval", f"acc {accuracy:.4g}"))
    out = cli("show", lenet.path).out
    assert "train: 8 steps in 2 epochs" in out and "compute" in out and "hardest" in out


@pytest.mark.slow
def test_they_work_on_a_run_that_is_being_written(cli):
    network = support.mlp()
    probe = Probe("0", "runs/live", every=1)
    with probe.attach(network):
        assert "running" in cli("show", "runs/live").out
        with probe.step():
            network(paddle.ones([2, 6]))
        while not (shown := runs.strict_json(cli("show", "runs/live", "--json").out))["layers"]:
            time.sleep(0.1)
        assert shown["status"] == "running" and shown["layers"][0]["shape"] == [2, 12]
        assert "running" in cli("ls").out


def test_findings_and_nan_are_reported_as_valid_json(cli):
    runs.tapped("run", [{"a": np.full((2, 3), np.nan, "float32")}], [{"loss": float("nan")}])
    shown = runs.strict_json(cli("show", "run", "--json").out)
    assert (shown["layers"][0]["nonfinite"], shown["layers"][0]["mean"]) == (6, None)
    finding = shown["findings"][0]
    out = cli("show", "run").out
    assert f"[{finding['code']}]" in out and finding["message"].split("\n")[0] in out
    assert finding["code"] in cli("ls", "run").out


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(cli, monkeypatch, terminal):
    names = ["[red]x[/red]", "\x1b[2Jgone\nline", "卷积:smile:"]
    runs.tapped("[bold]run", [dict.fromkeys(names, np.ones((2, 3)))], [{"[/]\x1b]0;t\x07": 1.0}])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    out = cli("show", "[bold]run").out
    for shown in ("[bold]run", "[red]x[/red]", r"\x1b[2Jgone\nline", "卷积:smile:", r"[/]\x1b]0;t"):
        assert shown in out
    assert "\x1b" not in out.replace("\x1b[1m", "").replace("\x1b[0m", "")


@pytest.mark.slow
def test_an_ascii_terminal_gets_ascii():
    runs.tapped("run", [{"卷积": np.arange(64.0).reshape(8, 8)}])
    done = runs.in_a_process("show", "run", PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and "@" * 16 in done.stdout and r"\u5377" in done.stdout


def test_runs_at_a_url_are_listed_and_shown(cli, tmp_path):
    url = f"memory://{tmp_path.name}"
    runs.loop(f"{url}/deep/one")
    assert [run["path"] for run in runs.strict_json(cli("ls", url, "--json").out)] == [
        f"{url}/deep/one"
    ]
    assert "[8, 12]" in cli("show", f"{url}/deep/one").out
