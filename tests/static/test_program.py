"""`probe.attach(executor, program)`."""

import contextlib
import gc
import os
import runpy
import weakref

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn, static
from paddle.nn import functional

import hapi_probe
from hapi_probe import Probe, tap
from tests.static.graphs import OLD_IR_OF_3, PIR, fresh
from tests.static.program_parts import (
    build,
    check_architecture,
    compilations,
    feeds,
    old_ir_only,
    weights,
)
from tests.support import ROOT, Rows, table

pytestmark = pytest.mark.compat


@pytest.mark.fast
@pytest.mark.slow
def test_training_is_unchanged_and_the_tensors_are_those_of_a_fetch():
    def train(fetch, probe_of=None):
        with fresh():
            n = build(rate=paddle.optimizer.lr.StepDecay(0.01, 100))
            probe = probe_of and probe_of(n)
            attached = probe and probe.attach(n.executor, n.main, metrics={"loss": n.loss})
            with attached or contextlib.nullcontext():
                got = [n.executor.run(n.main, feed=f, fetch_list=fetch(n)) for f in feeds()]
            return got, weights(n.main), probe, compilations(n.executor)

    bare, bare_weights, *_ = train(lambda n: [n.loss])
    truth, *_ = train(lambda n: [n.first, n.dropped, n.second])
    got, probed_weights, probe, compiled = train(
        lambda n: [n.loss],
        lambda n: Probe(["hidden", n.dropped, "relu_0.tmp_0", "ids"], every=2, strict=True),
    )
    run = probe.run
    assert got == bare and probed_weights == bare_weights
    assert compiled == 3  # the startup program, and the steps with and without recording
    assert run.names() == ["ids", "relu_0.tmp_0", "dropout_0.tmp_0", "hidden"]
    assert list(run.series("hidden").steps) == [0, 2, 4, 6]
    for step in (0, 2, 4, 6):
        expected = [feeds()[step]["ids"], *truth[step]]
        for name, array in zip(run.names(), expected, strict=True):
            assert_array_equal(run.series(name).at(step), array, strict=True)
    metrics = run.metrics()
    assert list(metrics["loss"]) == [float(loss) for (loss,) in bare]
    assert list(metrics["batch_size"]) == [8] * 6 + [2]
    assert list(metrics["lr"]) == [0.01] * 7
    assert run.status == "finished"


def test_an_intermediate_variable_is_gone_from_the_scope():
    n = build()
    n.executor.run(n.main, feed=feeds()[0], fetch_list=[n.loss])
    held = static.global_scope().find_var("relu_0.tmp_0")
    assert held is None or not held.get_tensor()._is_initialized()


def test_the_users_fetches_come_back_unchanged():
    n, feed = build(train=False), feeds()[0]
    calls = [
        ((n.main, feed), {}),
        ((), {"feed": feed, "fetch_list": n.first}),
        ((None, [feed], (n.first, n.x, n.first)), {}),
        ((n.main, feed, [[n.first, n.first], n.ids]), {"use_program_cache": True}),
        ((n.main, feed, [n.first], "feed", "fetch", None, False), {}),
        ((), {"program": n.main, "feed": feed, "fetch_list": [], "return_numpy": False}),
    ]
    if not PIR:
        calls.append(((static.CompiledProgram(n.main), feed, [n.first.name, "x"]), {}))

    def run_all():
        returned = [n.executor.run(*args, **kwargs) for args, kwargs in calls]
        return [(type(r), [(type(v), np.array(v).tolist()) for v in r]) for r in returned]

    bare, probe = run_all(), Probe([n.first, "x", "hidden"], every=1, strict=True)
    own = [n.first]
    with probe.attach(n.executor, metrics={"loss": n.loss}):
        assert run_all() == bare
        (first,) = n.executor.run(feed=feed, fetch_list=own)
        expected = first.copy()
        first[:] = -1
    assert len(own) == 1 and list(feed) == ["ids", "x", "y"]
    for step in range(len(calls) + 1):
        assert_array_equal(probe.run.series("relu_0.tmp_0").at(step), expected)


@pytest.mark.slow
def test_globs_functions_and_a_bare_probe():
    n = build()

    def names(layers):
        probe = Probe(layers, strict=True)
        with probe.attach(n.executor, n.main):
            n.executor.run(n.main, feed=feeds()[0])
        return probe.run.names()

    relus = ["relu_0.tmp_0", "relu_1.tmp_0"]
    assert names("relu_*.tmp_0") == names("relu*") == names("relu_?.*") == relus
    assert names(["relu_1", "hid*", n.second]) == ["relu_1.tmp_0", "hidden"]
    assert names(lambda name, variable: name.startswith("relu")) == relus
    assert names(lambda name, variable: list(variable.shape) == [-1, 6]) == ["x"]
    assert names("dropout_0.*") == ["dropout_0.tmp_0"]
    assert names("dropout_0.tmp_1") == ["dropout_0.tmp_1"]  # the mask
    assert names(n.layer.weight) == ["linear_0.w_0"]
    assert names([]) == []
    bare = names(None)
    assert {*relus, "hidden", "dropout_0.tmp_0"} < set(bare) < set(names("**"))
    assert not [name for name in bare if "grad" in name.lower() or "adam" in name or ".w_" in name]


def test_a_parameter_is_fetched_after_its_update():
    n = build()
    probe, scope = Probe(n.layer.weight, strict=True), static.global_scope()
    read = lambda: np.array(scope.find_var("linear_0.w_0").get_tensor())  # noqa: E731
    before = read()
    with probe.attach(n.executor):
        n.executor.run(feed=feeds()[0])
    assert_array_equal(probe.run.series("linear_0.w_0").at(0), read())
    assert not np.array_equal(before, read())


def test_wrong_choices_are_refused_before_a_folder_is_made():
    with fresh():
        foreign = static.data("foreign", [None, 3])
    n = build()

    def refused(error, match, *layers, others=(), capture="outputs", **options):
        with pytest.raises(error, match=match):
            Probe(*layers, capture=capture).attach(n.executor, *others, **options)

    unknown, option = hapi_probe.UnknownNameError, hapi_probe.OptionError
    refused(unknown, r"(?s)Closest: relu_\d.*Choose from: .*ids \[-1\].*hidden \[-1, 5\]", "relu_7")
    refused(unknown, r"Choose from: .*relu_0\.tmp_0 \[-1, 12\]", ["hidden", "conv*"])
    refused(unknown, "another program", foreign)
    refused(unknown, "`metrics`", metrics={"loss": "los"})
    refused(option, r"single numbers.*\[-1, 5\]", metrics={"h": "hidden"})
    refused(option, "'epoch'", metrics={"epoch": n.loss})
    refused(option, "dict", metrics=[n.loss])
    refused(option, "knows no layers", nn.ReLU)
    refused(option, "no variable", 3)
    refused(option, "`mode`", mode="test")
    refused(option, "one program", others=(n.main, n.clone))
    refused(hapi_probe.UnsupportedError, "inputs", capture="inputs")
    if not PIR:
        n.clone._pipeline_opt = {"standalone_opt": {"num_micro_batches": 2}}
        refused(hapi_probe.UnsupportedError, "pipeline", others=(n.clone,))
    assert not os.path.exists("runs") and "run" not in vars(n.executor)


def test_a_variable_that_cannot_be_fetched_is_an_error():
    x = static.data("x", [None, 6])
    shaped, inner = paddle.reshape(x, [-1, 2, 3]), []
    executor = static.Executor()
    if not PIR:
        with pytest.raises(hapi_probe.UnsupportedError, match="no values"):
            Probe(shaped.name.replace("tmp_0", "tmp_1")).attach(executor)
    if not OLD_IR_OF_3:  # which has no working cond
        static.nn.cond(
            paddle.mean(x) > 0, lambda: inner.append(functional.relu(x)) or inner[0], lambda: x * 2
        )
        for layers in (inner[0], "relu_0.tmp_0", "relu*"):
            with pytest.raises(hapi_probe.UnsupportedError, match="inside a branch"):
                Probe(layers).attach(executor)
    assert not os.path.exists("runs")


def test_a_fetch_that_comes_back_empty_is_an_error():
    old_ir_only()
    x = static.data("x", [None, 6])
    added = nn.Linear(6, 4)(x)
    loss = paddle.mean(functional.relu(added))
    executor = static.Executor()
    executor.run(static.default_startup_program())
    strategy = static.BuildStrategy()
    strategy.fuse_elewise_add_act_ops = True
    compiled = static.CompiledProgram(static.default_main_program(), strategy)
    feed = {"x": table(8).arrays[0]}
    assert executor.run(compiled, feed, [loss, added])[1] is None
    probe = Probe(added)
    with pytest.raises(hapi_probe.UnsupportedError, match="fuse"), probe.attach(executor, compiled):
        executor.run(compiled, feed, [loss])
    assert probe.run.status == "failed"


def test_running_from_a_dataset_is_refused_and_nothing_is_left_behind():
    n = build()
    facts = lambda: (str(n.main), sorted(vars(n.executor)), dict(generator.ids))  # noqa: E731
    generator = paddle.base.unique_name.generator
    before = facts()
    for method in ("train_from_dataset", "infer_from_dataset"):
        probe = Probe("hidden", reduce=lambda tensor: tensor.mean(axis=1), strict=True)
        with pytest.raises(hapi_probe.UnsupportedError, match=method), probe.attach(n.executor):
            (hidden,) = n.executor.run(feed=feeds()[0], fetch_list=[n.second])
            getattr(n.executor, method)(n.main, dataset=None)
        assert facts() == before and probe.run.status == "failed"
        assert_allclose(probe.run.series("hidden").at(0), hidden.mean(1), rtol=1e-5)


def test_other_programs_pass_through_and_a_clone_has_the_taps():
    n, probe = build(), Probe("hidden", strict=True)
    with probe.attach(n.executor, n.main):
        n.executor.run(static.default_startup_program())
        n.executor.run(n.clone, feed=feeds()[0])
        n.executor.run(n.main, feed=feeds()[0])
    both = Probe(["hidden", "relu_1.tmp_0"], "both", strict=True)
    for each in (probe, both):
        with each.attach(n.executor, n.clone, mode="eval"):
            n.executor.run(n.main, feed=feeds()[0])
            for feed in feeds():
                n.executor.run(n.clone, feed=feed)
    assert len(probe.run.metrics()["step"]) == 1
    assert probe.run.series("hidden", mode="eval").values.shape == (50, 5)
    assert_array_equal(
        *(both.run.series(x, mode="eval").values[:] for x in both.run.names(mode="eval"))
    )
    with fresh(), pytest.raises(hapi_probe.UnknownNameError):
        functional.relu(static.data("x", [None, 6]))
        Probe("hidden").attach(n.executor)


@pytest.mark.slow
def test_taps_name_parts_and_calls_and_keep_no_program_alive():
    program = static.Program()
    with static.program_guard(program, static.Program()):
        x = static.data("x", [None, 6])
        assert tap("x", x) is x
        tap("pair", {"twice": x * 2, "list": [x * 3]})
        tap("step", x + 1)
        last = x + 2
    tap("step", last)
    executor, probe, rows = static.Executor(), Probe(["x", "pair", "step"]), table(4).arrays[0]
    with probe.attach(executor, program, mode="predict"):
        executor.run(program, feed={"x": rows.tolist()})
    expected = {"x": rows, "pair:twice": rows * 2, "pair:list:0": rows * 3, "step": rows + 1}
    expected["step#2"] = rows + 2
    assert probe.run.names(mode="predict") == list(expected)
    for name, array in expected.items():
        assert_array_equal(probe.run.series(name, mode="predict").at(0), array, strict=True)

    with static.program_guard(program := static.Program(), static.Program()):
        tap("x", static.data("x", [None, 6]))
    reference = weakref.ref(program)
    del program
    gc.collect()
    assert reference() is None


def test_a_tap_keeps_its_value_when_the_variable_is_overwritten():
    x = static.data("x", [None, 6])
    hidden = tap("before", nn.Linear(6, 4)(x))
    if not PIR:
        paddle.assign(hidden * 2, hidden)
        with pytest.raises(hapi_probe.UnsupportedError, match="overwrites"):
            Probe("before").attach(static.Executor())
        return
    original = hidden * 1
    hidden[:, 0] = 7.0
    tap("between", hidden)
    hidden[:, 1] = 8.0
    rate = paddle.optimizer.lr.PiecewiseDecay([1], [1.0, 0.0])
    paddle.optimizer.SGD(rate).minimize(paddle.mean(hidden))
    executor, probe = static.Executor(), Probe(["before", "between"], every=1, strict=True)
    executor.run(static.default_startup_program())
    got = []
    with probe.attach(executor):
        for _ in range(3):
            got.append(executor.run(feed={"x": table(4).arrays[0]}, fetch_list=[original, hidden]))
            rate.step()
    assert compilations(executor) == 2
    assert not np.array_equal(got[0][0], got[1][0])
    assert_array_equal(got[1][0], got[2][0])  # the scheduler has set the rate to 0
    for step, (expected, final) in enumerate(got):
        assert_array_equal(probe.run.series("before").at(step), expected)
        expected[:, 0] = 7
        assert_array_equal(probe.run.series("between").at(step), expected)
        expected[:, 1] = 8
        assert_array_equal(final, expected)


@pytest.mark.slow
def test_a_watched_loader_gives_epochs_and_sample_indices():
    n, (x, y) = build(), table().arrays
    data = Rows(np.arange(50), x, y)
    lists = paddle.io.DataLoader(data, batch_size=8, shuffle=True, return_list=True)
    dicts = paddle.io.DataLoader(
        data, [n.ids, n.x, n.y], static.cpu_places(1), False, batch_size=8, shuffle=True
    )
    probe = Probe(["ids", "hidden"], every=1, strict=True)
    with probe.attach(n.executor, n.main):
        for batch in probe.watch(lists):
            n.executor.run(n.main, feed=dict(zip(["ids", "x", "y"], batch, strict=True)))
        for batch in probe.watch(dicts)():
            n.executor.run(n.main, feed=batch)
    run = probe.run
    assert list(run.metrics()["epoch"]) == [0] * 7 + [1] * 7
    assert list(run.epochs()["batch_size"]) == [50, 50]
    ids = run.series("ids").values[:]
    assert sorted(ids) == sorted([*range(50)] * 2) and list(ids[:50]) != sorted(ids[:50])
    assert_array_equal(run.series("hidden").samples, ids)


def test_a_first_axis_that_only_has_the_length_of_the_batch():
    x = static.data("x", [None, 6])
    tap("rows", x * 2), tap("columns", paddle.transpose(x, [1, 0]))
    executor, probe = static.Executor(), Probe(["rows", "columns"], max_rows=2, strict=True)
    with probe.attach(executor):
        executor.run(feed={"x": table(6).arrays[0]})
    assert [probe.run.series(name).at(0).shape for name in ("rows", "columns")] == [(2, 6), (6, 6)]


def test_a_loaded_inference_model():
    x = static.data("x", [None, 6])
    hidden = functional.relu(nn.Linear(6, 5)(x))
    outputs = [nn.Linear(5, 4)(hidden), nn.Linear(5, 2)(hidden)]
    executor, feed = static.Executor(), {"x": table(8).arrays[0]}
    executor.run(static.default_startup_program())
    (truth,) = executor.run(feed=feed, fetch_list=[hidden])
    static.save_inference_model("saved/net", [x], outputs, executor)
    program, _, targets = static.load_inference_model("saved/net", executor)
    bare = [executor.run(program, feed, fetches) for fetches in (targets, None)]
    probe = Probe(["x", "relu*"], strict=True)
    with probe.attach(executor, program, mode="predict"):
        got = [executor.run(program, feed, fetches) for fetches in (targets, None)]
    np.testing.assert_equal(got, bare)
    assert_array_equal(probe.run.series("relu_0.tmp_0", mode="predict").at(1), truth)


def test_a_pruned_run_is_recorded_unless_that_would_change_it():
    old_ir_only()
    n, feed = build(), feeds()[0]
    probe = Probe(n.first, every=1, strict=True)
    with probe.attach(n.executor):
        (first,) = n.executor.run(feed=feed, fetch_list=[n.first, n.update])
        assert len(n.executor.run(feed=feed, fetch_list=[n.loss], use_prune=True)) == 1
    assert_array_equal(probe.run.series("relu_0.tmp_0").at(0), first)
    with pytest.raises(hapi_probe.UnsupportedError, match="prunes relu_1"):  # noqa: SIM117
        with Probe("relu_1").attach(n.executor, n.clone):
            n.executor.run(n.clone, feed=feed, fetch_list=[n.first], use_prune=True)


@pytest.mark.slow
def test_a_vision_model():
    def make():
        resnet = paddle.vision.models.resnet
        network = resnet.ResNet(resnet.BasicBlock, 18, num_classes=4)
        network.layer3 = network.layer4 = nn.Identity()
        network.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(128, 4))
        return network

    check_architecture(make, (4, 3, 16, 16), lambda network: network.layer2)


@pytest.mark.slow
def test_an_lstm():
    def make():
        return nn.Sequential(nn.Embedding(9, 6), nn.LSTM(6, 8, num_layers=2, dropout=0.2))

    check_architecture(make, (2, 5), lambda network: network[1], "int64")


@pytest.mark.slow
def test_a_transformer_encoder():
    if OLD_IR_OF_3:
        pytest.skip("in the old IR, Paddle 3.3 itself has no paddle.matmul")

    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)

    check_architecture(make, (4, 5, 8), lambda network: network.layers[1].self_attn)


def test_the_example_exports_every_user():
    example = runpy.run_path(str(ROOT / "examples" / "export_embeddings.py"))
    example["main"](["--file", "all.npz"])
    program, embedding = example["build_user_tower"]()
    users = np.arange(500)
    feed = {"user_id": users, "age": example["age_of"](users)}
    (truth,) = static.Executor().run(program, feed, [embedding])
    with np.load("all.npz") as exported:
        assert_array_equal(exported["ids"], users)
        assert_allclose(exported["embeddings"], truth, rtol=1e-4, atol=1e-6)
    assert truth.shape == (500, 256) and len(np.unique(truth, axis=0)) == 500
