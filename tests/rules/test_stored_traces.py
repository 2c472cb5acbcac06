"""The rules, on the stored facts of real scripts. Nothing here needs Paddle."""

import ast
import json
import re
from pathlib import Path

import pytest

from hapi_probe.cli import main
from hapi_probe.rules import catalog
from hapi_probe.rules.base import Rule
from hapi_probe.rules.facts.loop import Progress
from tests.rules import traces

pytestmark = pytest.mark.fast

ROOT = Path(__file__).parents[2]
# For each script, its fault's code and words of the message; nothing for a healthy one.
EXPECTED = json.loads((traces.FOLDER.parent / "expected.json").read_text())
CODES = list(catalog.all_rules())


@pytest.mark.parametrize("name", traces.names())
def test_a_fault_gets_its_one_finding_and_a_healthy_script_none(name):
    findings, expected = traces.replayed(traces.load(name)), EXPECTED[name]
    assert [finding.code for finding in findings] == expected[:1]
    for finding in findings:
        assert [word for word in expected[1:] if word not in finding.message] == []
        assert finding.message.endswith(f"\n  Fix: {finding.fix}")
        assert finding.line is None or finding.line in finding.message


def test_a_finding_has_the_users_line():
    (finding,) = traces.replayed(traces.load("features_are_detached"))
    assert re.fullmatch(r".*faults\.py, line \d+ \(`.*\.detach\(\).*`\)", finding.line)


def codes(*names, ignore=()):
    """Return the codes of a run that has the facts of these scripts, each of another network."""
    calls = [call and ((name, call[0]), *call[1:]) for name in names for call in traces.load(name)]
    return [finding.code for finding in traces.replayed(calls, ignore)]


def test_only_a_finding_that_explains_it_hides_not_learning():
    flat, slow, cut = (
        "labels_are_read_one_row_late",
        "worker_waits_for_a_download",
        "backward_is_missing",
    )
    assert codes(slow, flat) == ["loader-blocks", "not-learning"]
    assert codes(cut, flat) == ["graph-cut"]
    assert codes(cut, flat, ignore=["graph-cut"]) == ["not-learning"]


def test_a_learning_rate_that_is_lowered_by_hand_between_calls_is_a_choice():
    def call(first, rate, ended):
        return [
            Progress(first + 1, 0, None, [1.0], [rate]),
            Progress(first + 99, 0, ended, [1.0] * 98, [rate] * 98),
        ]

    for ended, expected in (("call", []), (None, ["learning-rate-gone"])):
        facts = [
            *call(0, 0.1, ended),
            *call(99, 1e-6, None),
            *call(198, 1e-6, None),
            *call(297, 1e-6, None),
        ]
        assert [f.code for f in traces.findings_of(*facts, only="learning-rate-gone")] == expected


def test_a_code_is_reported_once_in_a_run():
    assert codes("softmax_in_forward", "sigmoid_before_a_loss_with_logits") == ["activation-twice"]


@pytest.fixture
def two_rules(monkeypatch):
    class Symptom(Rule):
        code, reads, is_symptom = "symptom", (int,), True

        def check(self, fact):
            return self.finding("It hurts.", "rest.")

    class Cause(Symptom):
        code, reads, is_symptom, hides = "cause", (Progress,), False, ("symptom",)

    monkeypatch.setitem(catalog.all_rules(), "symptom", Symptom)
    monkeypatch.setitem(catalog.all_rules(), "cause", Cause)


@pytest.mark.parametrize(("steps", "expected"), [(0, ["cause"]), (1, ["symptom", "cause"])])
def test_a_symptom_waits_one_inspected_step_for_its_cause(two_rules, steps, expected):
    calls = [(0, [1], None), *[None] * steps, (0, [Progress()], None)]
    assert [finding.code for finding in traces.replayed(calls)] == expected


@pytest.mark.parametrize("code", CODES)
def test_a_rule_is_whole_in_its_file(code, capsys):
    rule = catalog.all_rules()[code]
    assert rule.__module__.endswith(code.replace("-", "_")) and set(rule.hides) <= set(CODES)
    assert main(["explain", code]) == 0
    said = capsys.readouterr().out
    assert said.startswith(code) and said.index("Example:") < said.index("Use instead:")


def test_an_unknown_code_gets_the_nearest(capsys, monkeypatch):
    monkeypatch.delenv("HAPI_PROBE_DEBUG")
    assert main(["explain", "graph_cutt"]) == 2
    assert "Closest: graph-cut" in capsys.readouterr().err
    assert main(["explain", "--json"]) == 0
    assert [each["code"] for each in json.loads(capsys.readouterr().out)] == CODES


def test_the_docs_table_is_the_generated_one():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    assert f"\n\n{catalog.table_of_codes()}\n\n" in page, "run `make docs`"


def test_each_message_is_a_template_that_can_be_translated():
    for path in (ROOT / "hapi_probe" / "rules").glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "sentence":
                fields = set(re.findall(r"{(\w+)", node.args[0].value))
                assert fields == {keyword.arg for keyword in node.keywords}, (path, node.lineno)
            if isinstance(node, ast.JoinedStr):
                words = [part.value for part in node.values if isinstance(part, ast.Constant)]
                assert not re.search("[a-z]", "".join(words)), (path, node.lineno)
