"""Steps train although some have no update, or no optimizer and no `backward` makes theirs."""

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
    probed,
    train,
    update,
)

pytestmark = pytest.mark.compat

both_feeds = pytest.mark.parametrize("feed", [loader, arrays])


def focal(scores, labels):
    losses = cross_entropy(scores, labels, reduction="none")
    return ((1 - paddle.exp(-losses)) * losses).mean()


def trained(feed, learn, has_optimizer=True, count=24, **options):
    """The run of two epochs that give each loss to `learn`, and the losses of each mode."""
    printed = {}

    def script():
        network, optimizer = made() if has_optimizer else (Net(), None)
        printed.update(train=[], eval=[])
        for epoch in range(2):  # noqa: B007
            network.train()
            for x, y in feed(count, 0):
                printed["train"].append((loss := focal(network(x), y)).item())
                learn(network, optimizer, loss, len(printed["train"]) - 1)
                del loss
            network.eval()
            with paddle.no_grad():
                printed["eval"] += [focal(network(x), y).item() for x, y in feed(16, 1)]
        return network

    return probed(script, **options), printed


def assert_as_printed(run, printed):
    for mode, losses in printed.items():
        assert run.metrics(mode)["loss"] == pytest.approx(losses)
        assert epochs(run, mode) == np.repeat([0, 1], len(losses) // 2).tolist()


@both_feeds
@pytest.mark.parametrize("skipped", [(0,), (0, 1), (1,), (3,), (5,)], ids=str)
@pytest.mark.parametrize("has_backward", [False, True])
def test_a_skipped_batch_is_a_training_step(feed, skipped, has_backward):
    def learn(network, optimizer, loss, number):
        if number not in skipped:
            update(loss, optimizer)
        elif has_backward:
            loss.backward()
            optimizer.clear_grad()

    run, _ = trained(feed, learn, ignore=["gradients-discarded"])
    assert (epochs(run), epochs(run, "eval")) == ([0, 0, 0, 1, 1, 1], [0, 0, 1, 1])


@pytest.mark.parametrize("count", [8, 24])
def test_a_phase_that_never_updates_evaluates_without_any_other_mark(count):
    printed = {}

    def script():
        network, optimizer = made()
        printed.update(train=[], eval=[])
        for epoch in range(2):  # noqa: B007
            for phase in printed:
                for x, y in arrays(count, len(phase)):
                    printed[phase].append((loss := cross_entropy(network(x), y)).item())
                    if phase == "train":
                        update(loss, optimizer)
        return network

    assert_as_printed(probed(script), printed)


def test_phases_of_one_batch_each_are_told_by_their_names():
    printed = {}

    def script():
        network, optimizer = made()
        printed.update(train=[], eval=[])
        for epoch in range(2):  # noqa: B007
            for phase, (x, y) in zip(printed, arrays(16), strict=True):
                printed[phase].append((loss := cross_entropy(network(x), y)).item())
                if phase == "train":
                    update(loss, optimizer)
        return network

    assert_as_printed(probed(script), printed)


def by_hand(network, optimizer, loss, number):
    weights = network.parameters()
    for weight, gradient in zip(weights, paddle.grad(loss, weights), strict=True):
        weight.set_value(weight - 0.1 * gradient)


def by_optimizer(network, optimizer, loss, number):
    weights = network.parameters()
    for weight, gradient in zip(weights, paddle.grad(loss, weights), strict=True):
        weight.grad = gradient
    optimizer.step()
    optimizer.clear_grad()


def only_to_look(network, optimizer, loss, number):
    paddle.grad(2 * loss, network.head.weight, retain_graph=True)
    update(loss, optimizer)


@both_feeds
@pytest.mark.parametrize(
    ("learn", "has_optimizer"),
    [(by_hand, False), (by_hand, True), (by_optimizer, True), (only_to_look, True)],
)
def test_paddle_grad_is_the_backward_pass_of_a_step_without_another(feed, learn, has_optimizer):
    assert_as_printed(*trained(feed, learn, has_optimizer))


def test_an_idle_optimizer_holds_no_step_back_for_long():
    assert_as_printed(*trained(arrays, by_hand, count=8 * 70, ignore=["not-learning"]))


def test_gradients_that_only_prune_or_measure_train_nothing():
    def script():
        network, optimizer = made()
        for x, y in arrays(16, 1):
            (found,) = paddle.grad(cross_entropy(network(x), y), network.head.weight)
        network.head.weight.set_value(network.head.weight * (found > 0).astype("float32"))
        for x, y in arrays(24):
            update(cross_entropy(network(x), y), optimizer)
        return network

    assert epochs(probed(script)) == [0, 0, 0]


@both_feeds
@pytest.mark.parametrize("has_backward", [False, True])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_rounds_of_pruning_before_training_are_evaluations(feed, has_backward, has_optimizer):
    def script():
        network, optimizer = made() if has_optimizer else (Net(), None)
        network.eval()
        for _ in range(3):
            for x, y in feed(16, 1):
                loss = cross_entropy(network(x), y)
                loss.backward() if has_backward else paddle.grad(loss, network.parameters())
            for weight in network.parameters():
                weight.set_value(0.9 * weight + 0.01)
            network.clear_gradients()
        train(network, optimizer or made(lambda: network)[1], feed(24, 0))
        return network

    run = probed(script, ignore=["gradients-discarded"])
    assert (epochs(run), epochs(run, "eval")) == ([0, 0, 0], [0, 0, 1, 1, 2, 2])


def by_turns_of_a_while_loop(step):
    phase, rounds = "train", 0
    while rounds < 6:
        for x, y in arrays(24, len(phase)):
            step(x, y, phase == "train")
        phase, rounds = "val" if phase == "train" else "train", rounds + 1


def by_a_flag_beside_each_batch(step):
    for _ in range(3):
        for is_val, (x, y) in zip([False] * 3 + [True] * 3, arrays(48), strict=True):
            step(x, y, not is_val)


@pytest.mark.parametrize(
    ("loop", "unseen"), [(by_turns_of_a_while_loop, 3), (by_a_flag_beside_each_batch, 0)]
)
def test_a_line_that_serves_both_modes_has_its_validation_losses(loop, unseen):
    printed = {}

    def script():
        network, optimizer = made()
        printed.update(train=[], eval=[])

        def step(x, y, trains):
            loss = cross_entropy(network(x), y)
            printed["train" if trains else "eval"].append(loss.item())
            if trains:
                update(loss, optimizer)

        loop(step)
        return network

    run = probed(script, every=100)
    printed["eval"][:unseen] = [np.nan] * unseen  # nothing had shown that the line evaluates too
    for mode, losses in printed.items():
        assert run.metrics(mode)["loss"] == pytest.approx(losses, nan_ok=True)
