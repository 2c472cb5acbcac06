"""How findings are told and silenced, and what the rules cost and leave behind."""

import contextlib
import gc
import sys
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from hapi_probe import HealthWarning, Probe, RecordingWarning
from hapi_probe.bridge import graph
from hapi_probe.cli import main
from hapi_probe.rules.facts.trace import Graph
from hapi_probe.rules.network.softmax_axis import SoftmaxAxis
from tests.support import Rows, mlp, prepared, seed, table

pytestmark = pytest.mark.compat


def twice():
    return nn.Sequential(*mlp(), nn.Softmax())


def fit(model, probe, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(table(), batch_size=10, callbacks=[probe], **{"verbose": 0, **options})
    return [w.message for w in caught if issubclass(w.category, HealthWarning | RecordingWarning)]


def loop(probe, network, steps, clears=True, during=lambda number: None, rate=0.1):
    optimizer = paddle.optimizer.SGD(rate, parameters=network.parameters())
    x, y = map(paddle.to_tensor, table().arrays)
    with probe.attach(network, optimizer, verbose=0):
        for number in range(steps):
            with probe.step() as step:
                loss = F.cross_entropy(network(x), y)
                during(number)
                loss.backward()
                optimizer.step()
                if clears:
                    optimizer.clear_grad()
                step.log(loss=loss)


@pytest.mark.fast
def test_a_finding_is_warned_of_once_and_leads_the_closing_lines_and_show(capsys):
    model, probe = prepared(twice), Probe(out="run")
    (warning,) = fit(model, probe, verbose=2) + fit(model, probe)
    (finding,) = probe.run.findings
    assert (finding.code, finding.layer, finding.step) == ("activation-twice", "3", 0)
    assert str(warning) == f"[activation-twice] {finding.message}"
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("hapi-probe")]
    assert said[1].startswith("hapi-probe: [activation-twice] The output of") and "Fix:" in said[1]
    main(["show", "run"])
    shown = capsys.readouterr().out
    assert shown.index("[activation-twice]") < shown.index("train: ")


@pytest.mark.parametrize("options", [{"ignore": "activation-twice"}, {"health": False}])
def test_a_finding_can_be_silenced(options):
    probe = Probe(**options)
    assert fit(prepared(twice), probe) == probe.run.findings == []


def test_batch_calls_have_the_rules_too():
    model, probe = prepared(twice), Probe()
    with pytest.warns(HealthWarning, match="activation-twice"), probe.attach(model, verbose=0):
        model.train_batch(*([array] for array in table().arrays))


def test_a_loss_that_was_imported_by_name_is_seen():
    probe = Probe()
    (warning,) = fit(prepared(twice, loss=F.cross_entropy), probe)
    assert warning.code == "activation-twice"


def test_a_cause_silences_its_symptoms():
    def codes(**options):
        seed()
        network, probe = (
            nn.Sequential(*mlp()),
            Probe(every=1, capture=("outputs", "weights"), **options),
        )
        network[0].register_forward_post_hook(lambda layer, given, output: output.detach())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loop(probe, network, 40)
        return [finding.code for finding in probe.run.findings]

    assert codes() == ["graph-cut"]
    assert codes(ignore="graph-cut") == ["stuck-weights"]


def random_labels():
    rng = np.random.default_rng(0)
    return Rows(rng.normal(size=(960, 6)).astype("float32"), rng.integers(4, size=(960, 1)))


def linear():
    return prepared(lambda: nn.Linear(6, 4), optimizer=lambda **o: paddle.optimizer.SGD(0.1, **o))


@pytest.mark.parametrize("is_one_network", [True, False])
@pytest.mark.filterwarnings("ignore::hapi_probe.HealthWarning")
def test_the_rules_remember_each_network_from_call_to_call(is_one_network):
    model, probe = linear(), Probe([], check=False, dashboard=False)
    for _ in range(8):
        model = model if is_one_network else linear()
        model.fit(random_labels(), batch_size=32, verbose=0, callbacks=[probe])
    assert [f.code for f in probe.run.findings] == ["not-learning"] * is_one_network


def test_an_evaluation_in_the_middle_of_a_pass_is_no_new_start_and_no_end():
    class Evaluates(paddle.callbacks.Callback):
        def on_train_batch_end(self, step, logs=None):
            if step == 29:
                self.model.evaluate(table(), batch_size=50, verbose=0, callbacks=[probe])

    data, probe = table(1600), Probe([], dashboard=False)
    data.arrays[1][960:] = 0  # from there on, the pass has one class
    prepared().fit(data, batch_size=32, shuffle=False, verbose=0, callbacks=[Evaluates(), probe])
    assert probe.run.findings == []


def test_a_schedule_that_vanishes_in_a_later_stage_is_found():
    model, probe = prepared(), Probe([], dashboard=False)
    assert fit(model, probe, epochs=8) == []
    rate = paddle.optimizer.lr.MultiStepDecay(0.01, [2, 4])
    model.prepare(paddle.optimizer.SGD(rate, parameters=model.parameters()), nn.CrossEntropyLoss())
    (warning,) = fit(model, probe, epochs=8)
    assert warning.code == "learning-rate-gone" and "stepped on every batch" in str(warning)


@pytest.mark.parametrize("names_it", [True, False])
def test_a_call_that_only_takes_gradients_is_not_held_against_the_next(names_it):
    network, probe = mlp(), Probe([], dashboard=False)
    optimizer = paddle.optimizer.SGD(0.1, parameters=network.parameters())
    x, y = map(paddle.to_tensor, table().arrays)
    calls = [
        ([optimizer] * names_it, 5 if names_it else 40, 0),
        ([optimizer], 64, 1 if names_it else 32),
    ]
    for named, steps, every in calls:
        with probe.attach(network, *named, verbose=0):
            for number in range(1, steps + 1):
                with probe.step():
                    F.cross_entropy(network(x), y).backward()
                    if every and not number % every:
                        optimizer.step()
                    if not (every and number % every):
                        network.clear_gradients()
    assert probe.run.findings == []


def test_a_short_call_on_a_new_task_is_not_judged_by_the_steps_of_the_last():
    model, probe = linear(), Probe([], check=False, dashboard=False)
    model.fit(table(960), batch_size=32, epochs=6, verbose=0, callbacks=[probe])
    model.fit(random_labels(), batch_size=8, verbose=0, callbacks=[probe])
    assert probe.run.findings == []


def test_a_later_call_with_another_loss_is_looked_at_again():
    model, probe = prepared(twice, nn.CrossEntropyLoss(use_softmax=False)), Probe()
    assert fit(model, probe) == []
    model.prepare(model._optimizer, nn.CrossEntropyLoss())
    assert [warning.code for warning in fit(model, probe)] == ["activation-twice"]


def test_a_run_that_is_too_short_to_judge_has_no_finding():
    probe = Probe()
    loop(probe, mlp(), 10, rate=0.0)
    assert probe.run.findings == []


def test_a_warning_that_the_filter_raises_spoils_no_step():
    network, probe = mlp(), Probe()
    with warnings.catch_warnings(), pytest.raises(HealthWarning, match="gradients-not-cleared"):
        warnings.simplefilter("error", HealthWarning)
        loop(probe, network, 10, clears=False)
    assert probe.run.metrics()["step"].tolist() == [0, 1, 2, 3]


def test_a_rule_that_raises_is_switched_off_and_the_rest_go_on(monkeypatch):
    monkeypatch.delenv("HAPI_PROBE_DEBUG")
    monkeypatch.setattr(SoftmaxAxis, "check", lambda self, fact: {}["a bug"])
    probe = Probe()
    fit(prepared(twice), probe)
    assert [finding.code for finding in probe.run.findings] == ["activation-twice"]
    (note,) = probe.run.notes
    assert "softmax-axis" in note and "a bug" in note


def watched():
    return [paddle._C_ops.cross_entropy_with_softmax, F.dropout, vars(paddle.Tensor)["numpy"]]


def test_a_healthy_run_is_examined_early_and_then_rarely():
    own, examined = watched(), []
    seed()
    loop(Probe(), mlp(), 300, during=lambda n: F.dropout is not own[1] and examined.append(n))
    assert examined == [0, 1, 2, 16, 64, 256]
    assert watched() == own


def test_a_step_that_fails_leaves_no_wrapper():
    own, network = watched(), mlp()
    with contextlib.suppress(ZeroDivisionError):
        loop(Probe(), network, 1, during=lambda number: 1 / number)
    assert watched() == own
    assert not any(layer._forward_post_hooks for layer in network.sublayers(include_self=True))


def test_reading_the_graph_keeps_none_of_it():
    """Paddle's `grad_fn` leaks a reference on each read."""
    output = nn.Linear(2, 2)(paddle.ones([1, 2]))
    node = graph.node_of(output)
    gc.collect()
    held = sys.getrefcount(node)
    for _ in range(3):
        copy = graph.GraphCopy(plain := Graph())
        assert copy.add(output) in plain.upstream([copy.add(output * 2)])
        assert graph.node_of(output) is node
    del copy
    assert sys.getrefcount(node) == held == 2
    output.sum().backward()


def test_with_check_off_the_network_runs_once_in_a_step():
    class Counted(nn.Linear):
        def forward(self, x):
            with open("calls", "a") as file:
                file.write(".")
            return super().forward(x)

    loop(Probe(check=False), Counted(6, 4), 5)
    with open("calls") as file:
        assert file.read() == "....."


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet18", "googlenet", "mobilenet_v3_small", "shufflenet_v2_x0_25"]
)
def test_a_stock_model_has_no_finding_of_these_rules(name):
    seed()
    network, probe = getattr(paddle.vision.models, name)(num_classes=4), Probe([])
    optimizer = paddle.optimizer.Adam(parameters=network.parameters())
    size = 224 if name == "googlenet" else 32
    with probe.attach(network, optimizer, verbose=0):
        for _ in range(3 if name == "googlenet" else 14):
            with probe.step():
                scores = network(paddle.randn([4, 3, size, size]))
                scores = scores[0] if isinstance(scores, list | tuple) else scores
                F.cross_entropy(scores, paddle.to_tensor(np.arange(4))).backward()
                optimizer.step()
                optimizer.clear_grad()
    assert probe.run.findings == probe.run.notes == []
