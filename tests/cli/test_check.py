import sys
from pathlib import Path

import pytest

import hapi_probe
from tests.cli import runs

SOURCE = """
import argparse
import numpy as np
import paddle

argparse.ArgumentParser().parse_args()
print("loading")


class Rows(paddle.io.Dataset):
    def __init__(self, fault=None):
        self.fault = fault

    def __len__(self):
        return 40

    def __getitem__(self, index):
        x = np.random.default_rng(index).normal(size=4).astype("float32")
        return x[:3] if index == self.fault else x, np.array([index % 3])


class Dim(Rows):
    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(0, 256, (3, 8, 8)) / 255 / 255
        return image.astype("float32"), np.array([index % 3])


good, bad, dim = Rows(), Rows(fault=17), Dim()
loader = paddle.io.DataLoader(good, batch_size=8)
number = 3


def make():
    return loader


def broken():
    raise ValueError("no such split")


def narrow():
    network = paddle.nn.Linear(9, 3)
    model = paddle.Model(network)
    model.prepare(loss=paddle.nn.CrossEntropyLoss())
    return model
"""


@pytest.fixture(autouse=True)
def _users_module(_in_an_empty_folder, monkeypatch):
    Path("my_data.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_data", None)


@pytest.mark.parametrize("name", [":good", ":loader", ":make", ":Rows", ".py:good"])
def test_good_data_passes(cli, name):
    status, out, _ = cli("check", f"my_data{name}", "--json", "--full")
    report = runs.strict_json(out)
    assert (status, report["checked"], report["fields"][0]["shape"]) == (0, 40, [4])


@pytest.mark.slow
def test_a_fault_exits_with_one_and_names_the_sample(cli):
    done = runs.in_a_process("check", "my_data:bad", "--full", PYTHONSAFEPATH="1")
    assert done.returncode == 1 and "sample 17" in done.stdout and "Traceback" not in done.stderr
    status, out, _ = cli("check", "my_data:bad", "--full", "--json")
    assert (status, runs.strict_json(out)["error"]["index"]) == (1, 17)


def test_data_that_could_not_be_tried_does_not_pass(cli, monkeypatch):
    report = hapi_probe.DataReport(checked=0, total=40, fields=[], notes=["Its process died."])
    monkeypatch.setattr(hapi_probe, "check_data", lambda *arguments, **options: report)
    status, out, _ = cli("check", "my_data:good")
    assert status == 1 and "Its process died." in out


def test_the_model_is_tried(cli):
    assert cli("check", "my_data:good", "--model", "my_data:narrow").status == 1


@pytest.mark.slow
def test_a_warning_fails_only_when_asked_to(cli):
    status, out, _ = cli("check", "my_data:dim", "--json")
    (warning,) = runs.strict_json(out)["warnings"]
    assert status == 0
    status, out, _ = cli("check", "my_data:dim", "--strict")
    assert status == 1 and f"[{warning['code']}]" in out
    assert cli("check", "my_data:dim", "--strict", "--ignore", warning["code"]).status == 0


@pytest.mark.parametrize(
    ("reference", "hint"),
    [
        ("my_data", "module:object"),
        ("mydata:good", "Closest: my_data"),
        ("my_data:god", "Closest: good"),
        ("my_data:number", "dataset or a DataLoader"),
        ("my_data:broken", "no such split"),
    ],
)
def test_a_wrong_reference_gets_one_line(cli, reference, hint):
    status, _, err = cli("check", reference)
    assert (status, err.count("\n")) == (2, 1) and hint in err
