"""A figure belongs to the step whose outputs it is computed from, whichever step is running."""

import contextlib
import gc
import itertools
import weakref

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from hapi_probe.loops.automatic import kept_figures
from tests.loops.automatic.parts import (
    Net,
    arrays,
    cross_entropy,
    epochs,
    loader,
    made,
    numbered,
    probed,
    train,
    update,
)

pytestmark = pytest.mark.compat


def by_hand(scores, labels):
    return -(F.log_softmax(scores) * F.one_hot(labels.reshape([-1]), 4)).sum(1).mean()


def compared(scores, labels):
    return (scores.argmax(1) == labels.reshape([-1])).astype("float32").mean().item()


def by_function(scores, labels):
    return paddle.metric.accuracy(F.softmax(scores), labels.reshape([-1, 1])).item()


def by_metric(scores, labels):
    metric = paddle.metric.Accuracy()
    return float(metric.update(metric.compute(scores, labels.reshape([-1, 1])).numpy()))


ACCURACIES = [compared, by_function, by_metric]
MANNERS = ["eval no_grad", "no_grad", "eval", "neither"]


@contextlib.contextmanager
def evaluating(network, manner):
    if "eval" in manner:
        network.eval()
    with paddle.set_grad_enabled("no_grad" not in manner):
        yield
    network.train()


def held_out(rows, seed=1):
    return tuple(map(paddle.to_tensor, numbered(rows, seed).arrays))


def assert_stored(run, mode, truth):
    stored = run.metrics(mode)
    assert [name for name in stored if name.startswith(("acc", "loss"))] in (
        ["acc", "loss"],
        ["loss", "acc"],
    )
    np.testing.assert_allclose(np.stack([stored["loss"], stored["acc"]], 1), truth, rtol=1e-5)


@pytest.mark.parametrize("place", ["before the loss", "between the calls and losses", "after it"])
@pytest.mark.parametrize(
    ("batches", "rows", "manner", "accuracy", "loss_of"),
    [
        (*case, ACCURACIES[number % 3], [cross_entropy, by_hand][number // 3 % 2])
        for number, case in enumerate(itertools.product([loader, arrays], [8, 6], MANNERS))
    ],
)
def test_a_validation_inside_a_training_step_has_its_own_figures_and_layers(
    batches, rows, manner, accuracy, loss_of, place
):
    trained, validated = [], []
    u, v = held_out(rows)

    def script():
        network, optimizer = made()
        trained.clear(), validated.clear()

        def predict(here):
            with evaluating(network, manner):
                return network(u) if here == place else None

        def score(scores):
            if scores is not None:
                validated.append((loss_of(scores, v).item(), accuracy(scores, v)))

        for x, y in batches():
            scores = network(x)
            score(predict("before the loss"))
            unscored = predict("between the calls and losses")
            trained.append(((loss := loss_of(scores, y)).item(), accuracy(scores, y)))
            score(unscored)
            score(predict("after it"))
            update(loss, optimizer)
        return network

    run = probed(script, "seen")
    assert_stored(run, "train", trained)
    assert_stored(run, "eval", validated)
    assert epochs(run, "eval") == [0, 1, 2, 3] and run.names() == ["seen"] and run.notes == []
    np.testing.assert_array_equal(run.series("seen", mode="eval").at(0), u.numpy())
    assert run.samples("eval")["label"].tolist() == v.numpy().ravel().tolist() * 4


@pytest.mark.parametrize("accuracy", ACCURACIES)
@pytest.mark.parametrize("manner", ["eval no_grad", "neither"])
@pytest.mark.parametrize("sizes", [(8, 8), (8, 6), (8, 8, 8), (8, 6, 6)])
@pytest.mark.parametrize("calls", [1, 2])
def test_datasets_that_all_run_before_any_figure_have_their_own(calls, sizes, manner, accuracy):
    validated, data = [], [held_out(rows, seed) for seed, rows in enumerate(sizes, 1)]

    def script():
        network, optimizer = made()
        validated.clear()
        for _epoch in range(3):
            for x, y in arrays(16):
                loss = cross_entropy(scores := network(x), y)
                update(loss + F.mse_loss(scores, network(x + 1)) if calls == 2 else loss, optimizer)
            with evaluating(network, manner):
                first = network(data[0][0])
                second = network(data[1][0])
                third = network(data[2][0]) if data[2:] else None
                for scores, (_, y) in zip((first, second, third), data, strict=False):
                    validated.append((cross_entropy(scores, y).item(), accuracy(scores, y)))
        return network

    run = probed(script, "seen")
    assert_stored(run, "eval", validated)
    assert run.epochs("eval")["dataset"].tolist() == [*range(len(sizes))] * 3
    given = np.concatenate([x.numpy() for x, _ in data] * 3)
    np.testing.assert_array_equal(run.series("seen", mode="eval").values[:], given)


@pytest.mark.parametrize("batches", [loader, arrays])
@pytest.mark.parametrize("use", ["second loss", "guessed labels", "in numpy", "not at all"])
def test_a_scored_call_that_the_loss_uses_and_one_that_is_not_scored_stay_in_the_step(batches, use):
    u, v = held_out(8)

    def script():
        network, optimizer = made()
        for x, y in batches():
            loss = cross_entropy(scores := network(x), y)
            with paddle.set_grad_enabled(use == "second loss"):
                other = network(u)
            if use == "second loss":
                loss = loss + cross_entropy(other, v)
            elif use == "guessed labels":
                compared(other, v)
                loss = loss + cross_entropy(scores, F.softmax(other * 2).argmax(1))
            elif use == "in numpy":
                other.mean().item()
                loss = loss + F.mse_loss(scores, paddle.to_tensor(other.numpy() * 0.9))
            update(loss, optimizer)
        return network

    run = probed(script, "seen")
    assert epochs(run, "eval") == [] and run.series("seen#2").steps.tolist() == [0, 1, 2, 3]


def test_the_calls_that_stay_in_a_step_are_numbered_without_the_validation():
    (u, v), (w, _) = held_out(8), held_out(8, seed=2)

    def script():
        network, optimizer = made()
        for x, y in loader(8):
            loss = cross_entropy(network(x), y)
            cross_entropy(network(u), v).item()
            update(loss + network(w).square().mean(), optimizer)
        return network

    run = probed(script, "seen")
    assert run.names() == ["seen", "seen#2"] and epochs(run, "eval") == [0]
    np.testing.assert_array_equal(run.series("seen#2").at(0), w.numpy())


def test_a_long_first_validation_has_every_figure_although_few_steps_are_kept(monkeypatch):
    monkeypatch.setattr(kept_figures, "_MOST_FIGURES", 2)
    data, validated, metric = list(arrays(64, seed=1)), [], paddle.metric.Accuracy()

    def script():
        network, optimizer = made()
        validated.clear()
        for number, (x, y) in enumerate(loader(16)):
            loss = cross_entropy(network(x), y)
            metric.reset()
            for u, v in data if number else ():
                scores = network(u)
                own = metric.update(metric.compute(scores, v))
                validated.append((cross_entropy(scores, v).item(), float(own)))
            update(loss, optimizer)
        return network

    run = probed(script)
    assert_stored(run, "eval", validated)
    assert run.epochs("eval")["acc"].tolist() == pytest.approx([metric.accumulate()])


@pytest.mark.parametrize("is_inside_a_step", [False, True])
def test_outputs_that_wait_for_their_figures_are_not_held(is_inside_a_step):
    (u, v), (w, _) = held_out(8), held_out(6)

    def script():
        network, optimizer = made(Net)
        for x, y in loader(16):
            loss = cross_entropy(network(x), y)
            if not is_inside_a_step:
                update(loss, optimizer)
            given = u + 0
            cross_entropy(scores := network(given), v)
            outputs.append(weakref.ref(scores))
            del scores, given
            network(w)
            if is_inside_a_step:
                update(loss, optimizer)
        network(w)
        gc.collect()
        assert [each() for each in outputs] == [None] * len(outputs)
        return network

    outputs = []
    assert len(probed(script).metrics()["loss"]) == 2


def test_a_validation_batch_with_two_scored_calls_is_one_step():
    metric, printed = paddle.metric.Accuracy(), []

    def script():
        (network, optimizer), batches = made(), loader(seed=1, shuffle=False)
        printed.clear()
        for _epoch in range(2):
            train(network, optimizer, loader())
            metric.reset()
            with evaluating(network, "eval no_grad"):
                for x, y in batches:
                    metric.update(metric.compute(network(x[:4]), y[:4]))
                    metric.update(metric.compute(network(x[4:]), y[4:]))
            printed.append(metric.accumulate())
        return network

    assert probed(script).epochs("eval")["acc"].tolist() == pytest.approx(printed)


@pytest.mark.parametrize("batches", [loader, arrays])
@pytest.mark.parametrize("accuracy", [compared, by_function])
def test_a_call_that_is_scored_with_the_batchs_own_labels_is_no_validation(batches, accuracy):
    def script():
        network, optimizer = made()
        for x, y in batches():
            loss = by_hand(network(x + 0.1), y)
            with paddle.no_grad():
                accuracy(network(x * 1), y)
            update(loss, optimizer)
        return network

    run = probed(script, [], every=50)
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []


@pytest.mark.parametrize("batches", [loader, arrays])
@pytest.mark.parametrize("most_values", [0, 1000])
def test_labels_that_are_guessed_for_more_rows_are_no_validation(batches, most_values, monkeypatch):
    monkeypatch.setattr(kept_figures, "_MOST_VALUES", most_values)
    u, v = held_out(16)

    def script():
        network, optimizer = made()
        for x, y in batches():
            scores = network(x)
            with paddle.no_grad():
                guessed = network(u + 0.01)
            compared(guessed, v)
            loss = cross_entropy(network(u + 0.3), guessed.argmax(1))
            update(loss + cross_entropy(scores, y), optimizer)
        return network

    run = probed(script)
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []
    assert "no loss" not in "".join(run.notes)


def test_a_metric_of_arrays_goes_to_the_step_that_they_come_from():
    (u, _), (w, _), printed = held_out(8), held_out(8, seed=2), []
    labels = np.arange(8).reshape(8, 1) % 2

    def script():
        network, optimizer = made()
        train(network, optimizer, arrays(8))
        with evaluating(network, "eval no_grad"):
            first = network(u)
            second = network(w)
            both = [F.sigmoid(each[:, :1]).numpy() for each in (first, second)]
        printed.clear()
        for scores in both:
            (metric := paddle.metric.Recall()).update(scores, labels)
            printed.append(metric.accumulate())
        return network

    assert probed(script).epochs("eval")["recall"].tolist() == pytest.approx(printed)


def test_a_call_that_is_scored_only_in_some_steps_becomes_a_validation():
    (u, v), printed = held_out(8), []

    def script():
        network, optimizer = made()
        printed.clear()
        for number, (x, y) in enumerate(loader(48)):
            loss, scores = cross_entropy(network(x), y), network(u)
            if number % 2:
                printed.append(by_function(scores, v))
            update(loss, optimizer)
        return network

    stored = probed(script).metrics("eval")["acc"]
    assert stored[~np.isnan(stored)].tolist() == printed


def test_a_validation_inside_a_closure_does_not_end_its_step():
    (u, v), trained, validated = held_out(8), [], []

    def script():
        network = Net()
        optimizer = paddle.optimizer.LBFGS(0.1, max_iter=3, parameters=network.parameters())
        trained.clear(), validated.clear()
        for x, y in loader(24):

            def closure(x=x, y=y):
                optimizer.clear_grad()
                loss = cross_entropy(network(x), y)
                with paddle.no_grad():
                    validated.append(cross_entropy(network(u), v).item())
                loss.backward()
                return loss

            trained.append(optimizer.step(closure).item())
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == trained
    assert run.metrics("eval")["loss"].tolist() == validated
    assert set(run.metrics("eval")["dataset"]) == {0}


@pytest.mark.parametrize(("first", "manner"), [(0, "no_grad"), (2, "no_grad"), (2, "neither")])
def test_a_validation_is_stored_although_its_step_has_no_backward_pass_of_its_own(first, manner):
    (u, v), validated = held_out(20), []

    def script():
        (network, optimizer), total = made(), 0
        validated.clear()
        for number, (x, y) in enumerate(loader(48)):
            total = total + cross_entropy(network(x), y)
            if number % 2:
                update(total, optimizer)
                total = 0
            elif number >= first:
                with evaluating(network, manner):
                    validated.append(cross_entropy(network(u), v).item())
        return network

    run = probed(script)
    assert run.metrics("eval")["loss"].tolist() == validated and epochs(run) == [0] * 6


@pytest.mark.parametrize("batches", [loader, arrays])
def test_each_call_of_a_rollout_inside_a_step_is_an_evaluation_step(batches):
    (u, _), validated = held_out(20), []

    def script():
        network, optimizer = made(lambda: paddle.nn.Linear(6, 6))
        validated.clear()
        for x, _ in batches(16):
            loss, state = F.mse_loss(network(x), x), u
            for _ in range(3):
                with paddle.no_grad():
                    state = network(state)
                validated.append(F.mse_loss(state, u).item())
            update(loss, optimizer)
        return network

    assert probed(script, []).metrics("eval")["loss"].tolist() == validated
