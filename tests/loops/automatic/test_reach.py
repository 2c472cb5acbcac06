"""A backward pass belongs to the steps that it reaches, wherever the script evaluates."""

import copy
import gc
import itertools

import numpy as np
import paddle
import pytest

from tests.loops.automatic.parts import (
    Net,
    arrays,
    cross_entropy,
    epochs,
    loader,
    made,
    numbered,
    probed,
    update,
)

pytestmark = pytest.mark.compat


def held_out_arrays():
    x, y = map(paddle.to_tensor, numbered(12, seed=1).arrays)
    return [(x[:6], y[:6]), (x[6:], y[6:])]


SOURCES = {
    "loaders": (loader, lambda: loader(16, seed=1, shuffle=False)),
    "arrays": (arrays, held_out_arrays),
    "a loader to validate": (arrays, lambda: loader(16, seed=1, shuffle=False)),
    "a loader to train": (loader, held_out_arrays),
}
PLACES = ["before backward", "before update", "after update"]
MANNERS = ["eval no_grad", "no_grad", "eval", "neither"]
CASES = [*itertools.product(SOURCES, PLACES, MANNERS)]


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize(("way", "place", "manner"), CASES)
def test_a_validation_anywhere_in_a_step_leaves_its_loss_alone(way, place, manner, calls):
    losses, validated = [], []

    def script():
        network, optimizer = made()
        batches, held_out = SOURCES[way][0], SOURCES[way][1]()
        losses.clear(), validated.clear()

        def validate(here):
            if here == place:
                network.eval() if "eval" in manner else None
                with paddle.set_grad_enabled("no_grad" not in manner):
                    for x, y in held_out:
                        validated.append(cross_entropy(network(x), y).item())
                network.train()

        for x, y in batches():
            loss = cross_entropy(network(x), y)
            if calls == 2:
                loss = loss + cross_entropy(network(x[:3] + 1), y[:3])
            validate("before backward")
            loss.backward()
            validate("before update")
            optimizer.step()
            optimizer.clear_grad()
            validate("after update")
            losses.append(loss.item())
        return network

    run = probed(script, [], every=50)
    assert run.metrics()["loss"].tolist() == losses and epochs(run) == [0] * 4
    assert run.metrics()["batch_size"].tolist() == [8] * 4
    assert epochs(run, "eval") == [0, 0, 1, 1, 2, 2, 3, 3]
    assert run.metrics("eval")["loss"].tolist() == pytest.approx(validated)


def test_calls_of_other_sizes_for_one_loss_are_one_step_with_every_call_recorded():
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for x, y in arrays():
            loss = cross_entropy(network(x), y)
            loss = loss + network(x[:3] + 1).square().mean()
            loss = loss + network(x[:5] + 2).square().mean()
            losses.append(update(loss, optimizer))
        return network

    run, x = probed(script, "seen"), numbered().arrays[0]
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []
    assert run.names() == ["seen", "seen#2", "seen#3"] and run.notes == []
    for step in range(4):
        batch = x[8 * step : 8 * step + 8]
        for name, given in ("seen", batch), ("seen#2", batch[:3] + 1), ("seen#3", batch[:5] + 2):
            np.testing.assert_array_equal(run.series(name).at(step), given)


def test_a_loader_that_is_begun_inside_a_step_may_feed_its_loss():
    losses = []

    def script():
        network, optimizer = made()
        other = loader(seed=1, shuffle=False)
        losses.clear()
        for x, y in loader():
            loss = cross_entropy(network(x), y)
            u, v = next(iter(other))
            losses.append(update(loss + cross_entropy(network(u), v), optimizer))
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == losses
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []


def test_a_weight_outside_the_network_is_trained_on_its_outputs():
    losses = []

    def script():
        network = Net()
        network.eval()
        temperature = paddle.create_parameter([1], "float32", is_bias=True)
        optimizer = paddle.optimizer.SGD(0.1, parameters=[temperature])
        losses.clear()
        for x, y in loader():
            with paddle.no_grad():
                scores = network(x)
            losses.append(update(cross_entropy(scores / temperature.exp(), y), optimizer))
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []


def test_each_batch_of_a_fresh_copy_is_a_step():
    losses = []

    def script():
        network = Net()
        losses.clear()
        for _ in range(3):
            (x, y), (u, v) = arrays(16)
            fast = copy.deepcopy(network)
            inner = paddle.optimizer.SGD(0.1, parameters=fast.parameters())
            losses.append(update(cross_entropy(fast(x), y), inner))
            losses.append(update(cross_entropy(fast(u), v), inner))
            query = cross_entropy(fast(u[:5]), v[:5])
            query.backward()
            losses.append(query.item())
        return network

    run = probed(script, [], health=False)
    assert run.metrics()["loss"].tolist() == losses[:-1]  # no update follows the last


def test_the_loss_goes_on_under_the_next_optimizer():
    losses = []

    def script():
        network, first = made()
        x, y = next(arrays())
        losses[:] = [update(cross_entropy(network(x), y), first) for _ in range(3)]
        second = paddle.optimizer.SGD(0.1, parameters=network.parameters())
        losses.extend(update(cross_entropy(network(x), y), second) for _ in range(3))
        return network

    assert probed(script).metrics()["loss"].tolist() == losses


@pytest.mark.parametrize("scores_both", [False, True])
def test_two_lines_that_take_turns_are_one_evaluation_step_unless_each_has_figures(scores_both):
    scored = []

    def script():
        network, optimizer = made()
        scored.clear()
        for _ in range(2):
            x, y = next(arrays())
            anchors = network(x[:4])
            update(cross_entropy(network(x) - anchors.mean(0), y), optimizer)
            with paddle.no_grad():
                for x, y in arrays(24):
                    support = network(x[:4])
                    if scores_both:
                        scored.append(paddle.metric.accuracy(support, y[:4]).item())
                    scores = network(x)
                    scored.append(paddle.metric.accuracy(scores, y).item())
        return network

    stored = probed(script).metrics("eval")
    if scores_both:
        assert stored["dataset"].tolist() == [0, 0, 0, 1, 1, 1] * 2
        by_pass = np.reshape(scored, (2, 3, 2)).transpose(0, 2, 1)
        assert stored["acc"].tolist() == by_pass.ravel().tolist()
    else:
        assert stored["epoch"].tolist() == [0, 0, 0, 1, 1, 1] and stored["acc"].tolist() == scored


def test_one_vector_without_a_batch_axis_is_one_sample():
    def script():
        network, optimizer = made()
        for x in paddle.to_tensor(numbered(3).arrays[0]):
            update(network(x).square().mean(), optimizer)
        return network

    assert probed(script, [], every=2).metrics()["batch_size"].tolist() == [1, 1, 1]


def test_a_note_says_why_a_loss_on_rows_that_training_picks_otherwise_is_absent():
    def script():
        (network, optimizer), (x, y) = made(), next(arrays())
        update(cross_entropy(network(x)[:4], y[:4]), optimizer)
        network.eval()
        cross_entropy(paddle.gather(network(x), paddle.arange(4, 8)), y[4:])
        return network

    run = probed(script)
    assert "loss" not in run.metrics("eval") and "steps have no loss" in "".join(run.notes)


def test_a_target_network_that_runs_first_is_part_of_the_step():
    def script():
        (network, optimizer), target = made(), Net()
        for x, _ in arrays():
            with paddle.no_grad():
                wanted = target(x + 1)
            update((network(x) - wanted).square().mean(), optimizer)
        return network

    run = probed(script)
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []


def test_two_calls_of_a_helper_on_one_line_are_two_datasets():
    scores = []

    def score(network, x, y):
        with paddle.no_grad():
            return cross_entropy(network(x), y).item()

    def script():
        (network, optimizer), (own, other) = made(), arrays(16)
        scores.clear()
        for _ in range(12):  # enough for Python to optimise the loop
            update(cross_entropy(network(own[0] + 0), own[1]), optimizer)
            scores.extend([score(network, *own), score(network, *other)])
        return network

    stored = probed(script).epochs("eval")
    assert stored["loss"].tolist() == scores and stored["dataset"].tolist() == [0, 1] * 12


def test_another_networks_predictions_are_not_taken_for_labels():
    def script():
        (network, optimizer), other = made(), Net()
        update(cross_entropy(network((batch := next(arrays()))[0]), batch[1]), optimizer)
        with paddle.no_grad():
            for x, y in loader(8, seed=1, shuffle=False):
                cross_entropy(scores := network(x), y)
                (scores.argmax(1) == other(x).argmax(1)).sum()
        return network

    assert np.isnan(probed(script).samples("eval")["label"]).all()


def test_batches_that_outlive_their_loader_and_dataset_are_steps():
    def script():
        (network, optimizer), batches = made(), list(loader())
        gc.collect()
        for x, y in batches:
            update(cross_entropy(network(x), y), optimizer)
        return network

    assert len(epochs(probed(script, check="quick"))) == 4


def test_a_validation_in_eval_mode_may_have_trainings_batch_size():
    validated = []

    def script():
        (network, optimizer), held_out = made(), list(arrays(16, seed=1))
        validated.clear()
        for x, y in loader():
            loss = cross_entropy(network(x), y)
            network.eval()
            with paddle.no_grad():
                validated.extend(cross_entropy(network(u), v).item() for u, v in held_out)
            network.train()
            update(loss, optimizer)
        return network

    assert probed(script).metrics("eval")["loss"].tolist() == validated


def test_the_closures_of_an_optimizer_that_takes_over_have_the_loss():
    losses = []

    def script():
        (network, first), (x, y) = made(), next(arrays())
        second = paddle.optimizer.LBFGS(0.1, max_iter=3, parameters=network.parameters())
        losses[:] = [update(cross_entropy(network(x), y), first) for _ in range(2)]

        def closure():
            second.clear_grad()
            (loss := cross_entropy(network(x), y)).backward()
            losses.append(loss.item())
            return loss

        second.step(closure), second.step(closure)
        return network

    assert probed(script).metrics()["loss"].tolist() == losses


def test_a_network_may_be_exported_before_the_backward_pass():
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for number, (x, y) in enumerate(loader()):
            loss = cross_entropy(network(x), y)
            if number == 2:
                paddle.jit.save(network, "exported/net", [paddle.static.InputSpec([None, 6])])
                network.train()
            losses.append(update(loss, optimizer))
        return network

    run = probed(script, [], every=50)
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []
