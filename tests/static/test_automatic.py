"""`probe.attach()` in a script that runs static programs."""

import types

import numpy as np
import paddle
import pytest
from paddle import nn, static

from hapi_probe import DataError, Probe, UnknownNameError, tap
from tests.loops.automatic.parts import assert_true_indices, epochs, loader, numbered
from tests.support import Rows, seed

pytestmark = [pytest.mark.fast, pytest.mark.compat]


def built():
    seed()
    main, startup = static.Program(), static.Program()
    with paddle.utils.unique_name.guard(), static.program_guard(main, startup):
        x, y = static.data("x", [None, 6]), static.data("y", [None, 1], "int64")
        first, last = nn.Linear(6, 12), nn.Linear(12, 4)
        weights = [each.name for each in (first.weight, first.bias, last.weight, last.bias)]
        hidden = nn.functional.relu(first(x))
        loss = nn.functional.cross_entropy(scores := last(hidden), y)
        accuracy = paddle.metric.accuracy(scores, y, k=2)
        test = main.clone(for_test=True) if not paddle.framework.in_pir_mode() else main.clone()
        paddle.optimizer.Adam(0.01).minimize(loss)
    named = {"hidden": hidden, "loss": loss, "weights": weights, "accuracy": accuracy}
    return types.SimpleNamespace(main=main, startup=startup, test=test, **named)


def script(fetches_hidden):
    parts, executor, fetched = built(), static.Executor(), []
    wanted = [parts.loss, parts.hidden] if fetches_hidden else []
    with static.scope_guard(static.Scope()):
        executor.run(parts.startup)
        training, held_out = loader(), loader(16, seed=1, shuffle=False)
        for _ in range(2):
            for x, y in training:
                fetched.append(executor.run(parts.main, {"x": x, "y": y}, wanted))
            for x, y in held_out:
                executor.run(parts.test, feed={"x": x, "y": y})
    return fetched


def test_each_run_that_is_fed_is_a_step(capsys):
    losses, hidden = zip(*script(fetches_hidden=True), strict=True)
    probe = Probe(["x", "relu_0.tmp_0"], out="run", every=1)
    with probe.attach():
        assert script(fetches_hidden=False) == [[]] * 8
    run = probe.run
    assert epochs(run) == [0] * 4 + [1] * 4 and epochs(run, "eval") == [0, 0, 1, 1]
    assert run.metrics()["loss"].tolist() == [loss.item() for loss in losses]
    np.testing.assert_array_equal(run.series("relu_0.tmp_0").values[:], np.concatenate(hidden))
    assert_true_indices(run, "train", "x")
    assert_true_indices(run, "eval", "x")
    assert (run.findings, run.notes) == ([], [])
    assert "found a static program that trains with adam" in capsys.readouterr().err


def test_an_evaluations_program_has_its_loss_accuracy_and_samples():
    probe, parts, executor = Probe(out="run"), built(), static.Executor()
    with probe.attach(), static.scope_guard(static.Scope()):
        executor.run(parts.startup)
        top = [executor.run(parts.main, {"x": x, "y": y}, [parts.accuracy]) for x, y in loader()]
        for x, y in loader(16, seed=1, shuffle=False):
            executor.run(parts.test, feed={"x": x, "y": y})
        weights = [
            np.array(static.global_scope().find_var(name).get_tensor()) for name in parts.weights
        ]
    x, y = numbered(16, 1).arrays
    scores = np.maximum(x @ weights[0] + weights[1], 0) @ weights[2] + weights[3]
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(16), y[:, 0]]
    run, samples = probe.run, probe.run.samples("eval")
    assert run.metrics()["acc_top2"].tolist() == [value.item() for (value,) in top]
    assert run.epochs("eval")["loss"] == pytest.approx([losses.mean()], 1e-5)
    assert run.epochs("eval")["acc"].tolist() == [np.mean(scores.argmax(1) == y[:, 0])]
    np.testing.assert_allclose(samples["loss"], losses, 1e-4)
    assert samples["prediction"].tolist() == scores.argmax(1).tolist()
    assert samples["index"].tolist() == list(range(16))


def test_a_name_needs_to_be_in_only_one_of_the_programs():
    parts, executor, other = built(), static.Executor(), static.Program()
    with static.program_guard(other, static.Program()):
        doubled = tap("doubled", static.data("z", [None, 2]) * 2)
    x, y = numbered(8).arrays
    probe = Probe(["doubled", "relu_0.tmp_0"], out="run", every=1)
    with probe.attach():
        executor.run(parts.startup)
        for _ in range(3):
            executor.run(parts.main, {"x": x, "y": y})
            executor.run(other, {"z": x[:, :2].copy()}, [doubled])
    assert (probe.run.names(), probe.run.names(mode="eval")) == (["relu_0.tmp_0"], ["doubled"])
    np.testing.assert_array_equal(probe.run.series("doubled", mode="eval").at(2), x[:, :2] * 2)


def test_a_misspelt_variable_is_an_error_with_the_closest_names(tmp_path):
    probe = Probe("relu_0.tmp0", out=tmp_path / "run", check=False)
    with pytest.raises(UnknownNameError, match=r"Closest: relu_0\.tmp_0"), probe.attach():
        script(fetches_hidden=False)
    assert not (tmp_path / "run").exists()


def test_a_bare_probe_takes_summaries_and_changes_no_result():
    alone = script(fetches_hidden=True)
    probe = Probe(out="run", check=False)
    with probe.attach():
        probed = script(fetches_hidden=True)
    assert [loss.item() for loss, _ in probed] == [loss.item() for loss, _ in alone]
    assert "relu_0.tmp_0" in probe.run.names()


@pytest.mark.parametrize(("field", "words"), [(0, "the id 50"), (1, "the label 50")])
def test_a_bad_id_or_label_is_named_by_its_sample(field, words):
    fields = np.ones((2, 32, 1), "int64")
    fields[1, 2], fields[field, 19] = -100, 50
    ids, labels = (static.data(name, [None, 1], "int64") for name in ("ids", "labels"))
    loss = nn.functional.cross_entropy(nn.Embedding(9, 4)(ids.reshape([-1])), labels)
    paddle.optimizer.SGD(0.1).minimize(loss)
    executor = static.Executor()
    executor.run(static.default_startup_program())
    with pytest.raises(DataError, match=words) as caught, Probe(out="run", check=False).attach():
        for batch in paddle.io.DataLoader(Rows(*fields), batch_size=8, shuffle=True):
            executor.run(feed=dict(zip(("ids", "labels"), batch, strict=True)), fetch_list=[loss])
    assert (caught.value.index, caught.value.field) == (19, field)


def test_a_program_trains_once_it_has_been_given_an_optimizer():
    loss = nn.Linear(6, 1)(static.data("x", [None, 6])).mean()
    executor, probe = static.Executor(), Probe(out="run")
    with probe.attach():
        for _ in range(2):
            executor.run(static.default_startup_program())
            for _ in range(3):
                executor.run(feed={"x": numbered(8).arrays[0]}, fetch_list=[loss])
            paddle.optimizer.SGD(0.1).minimize(loss)
    assert epochs(probe.run, "eval") == epochs(probe.run) == [0, 0, 0]


def test_a_reshaped_bias_is_not_taken_for_a_layers_output():
    main, startup, executor = static.Program(), static.Program(), static.Executor()
    with paddle.utils.unique_name.guard(), static.program_guard(main, startup):
        convolution = nn.Conv2D(1, 16, 3, bias_attr=paddle.ParamAttr(learning_rate=0.0))
        loss = convolution(static.data("x", [None, 1, 4, 4])).square().mean()
        paddle.optimizer.SGD(0.01).minimize(loss)
    probe, images = Probe(out="run"), np.random.default_rng(0).normal(size=(60, 4, 1, 4, 4))
    with probe.attach(), static.scope_guard(static.Scope()):
        executor.run(startup)
        for batch in images.astype("float32"):
            executor.run(main, {"x": batch}, [loss])
    assert probe.run.findings == []


def test_programs_that_take_turns_have_their_own_losses_and_learning_rates():
    startup, programs, executor = static.Program(), [], static.Executor()
    for target, rate in (0, 0.1), (10, 0.001):
        with static.program_guard(main := static.Program(), startup):
            loss = (nn.Linear(6, 1)(static.data("x", [None, 6])) - target).square().mean()
            paddle.optimizer.SGD(rate).minimize(loss)
        programs.append((main, loss))
    probe, feed = Probe(out="run"), {"x": numbered(8).arrays[0]}
    with probe.attach(), static.scope_guard(static.Scope()):
        executor.run(startup)
        losses = [executor.run(main, feed, [loss])[0].item() for main, loss in programs * 3]
    for names, start, rate in (("loss", "lr"), 0, 0.1), (("loss_1", "lr_1"), 1, 0.001):
        own, rates = (probe.run.metrics()[name] for name in names)
        assert own[start::2].tolist() == losses[start::2] and np.isnan(own[1 - start :: 2]).all()
        assert rates[start::2].tolist() == [rate] * 3 and np.isnan(rates[1 - start :: 2]).all()


def test_an_evaluation_before_training_has_its_loss_as_later_ones_do():
    x, y = numbered(8).arrays
    probe, parts, executor = Probe(out="run"), built(), static.Executor()
    with probe.attach(), static.scope_guard(static.Scope()):
        executor.run(parts.startup)
        executor.run(parts.test, {"x": x, "y": y})
        same = executor.run(parts.main, {"x": x, "y": y}, [parts.loss])
        executor.run(parts.test, {"x": x, "y": y})
        same += executor.run(parts.main, {"x": x, "y": y}, [parts.loss])
    assert probe.run.metrics("eval")["loss"].tolist() == pytest.approx(np.ravel(same))


def test_an_agents_acting_between_updates_is_one_pass():
    executor, probe = static.Executor(), Probe(out="run", dashboard=False)
    main, startup = static.Program(), static.Program()
    with paddle.utils.unique_name.guard(), static.program_guard(main, startup):
        values = nn.Linear(6, 2)(static.data("x", [None, 6]))
        acting = main.clone()
        paddle.optimizer.SGD(0.01).minimize(values.square().mean())
    x, _ = numbered(8).arrays
    with static.scope_guard(static.Scope()), probe.attach():
        executor.run(startup)
        for _ in range(4):
            executor.run(acting, {"x": x[:1]})
            executor.run(main, {"x": x})
    assert epochs(probe.run, "eval") == [0] * 4 and len(epochs(probe.run)) == 4


@pytest.mark.parametrize("also", [None, "hits", "second loss", "its square"])
def test_an_evaluation_has_its_cross_entropy_although_training_adds_a_term(also):
    main, startup = static.Program(), static.Program()
    with paddle.utils.unique_name.guard(), static.program_guard(main, startup):
        x, y = static.data("x", [None, 6]), static.data("y", [None, 1], "int64")
        loss = nn.functional.cross_entropy(scores := nn.Linear(6, 4)(x), y)
        if also == "hits":
            paddle.mean(paddle.cast(paddle.equal(paddle.topk(scores, 1)[1], y), "float32"))
        elif also:
            loss * loss if also == "its square" else paddle.mean(2 * scores)
        test = main.clone() if paddle.framework.in_pir_mode() else main.clone(for_test=True)
        paddle.optimizer.SGD(0.1).minimize(loss + paddle.mean(scores * scores))
    probe, executor = Probe(out="run"), static.Executor()
    feed = dict(zip("xy", numbered(8).arrays, strict=True))
    with probe.attach(), static.scope_guard(static.Scope()):
        executor.run(startup)
        executor.run(main, feed)
        executor.run(test, feed)
        (own,) = executor.run(main, feed, [loss])  # on the weights that were evaluated
    stored, notes = probe.run.metrics("eval"), "".join(probe.run.notes)
    is_in_doubt = also in ("second loss", "its square")
    assert ("have no loss" in notes) == is_in_doubt == ("loss" not in stored)
    assert is_in_doubt or stored["loss"] == pytest.approx([own.item()])
