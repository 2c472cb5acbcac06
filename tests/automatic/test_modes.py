"""Steps that are training without an update of their own, and the epochs of a reader."""

import numpy as np
import paddle
import pytest

from tests.automatic.parts import (
    Net,
    arrays,
    cross_entropy,
    epochs,
    evaluate,
    loader,
    made,
    numbered,
    probed,
    train,
    update,
)

pytestmark = pytest.mark.compat


@pytest.mark.parametrize("batches", [loader, arrays])
@pytest.mark.parametrize("clears", [True, False])
def test_batches_that_are_left_over_from_accumulation_are_training(batches, clears):
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for _ in range(2):
            for number, (x, y) in enumerate(batches(80), 1):
                loss = cross_entropy(network(x), y)
                loss.backward()
                losses.append(loss.item())
                if number % 4 == 0:
                    optimizer.step()
                    optimizer.clear_grad()
            if clears:
                optimizer.clear_grad()
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []


def test_a_batch_that_the_loop_skips_is_training_and_leaves_the_epochs_loss_alone():
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for number, (x, y) in enumerate(loader()):
            loss = cross_entropy(network(x), y)
            if number != 2:
                losses.append(update(loss, optimizer))
        return network

    run = probed(script)
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []
    assert run.epochs()["loss"].tolist() == pytest.approx([np.mean(losses)])


@pytest.mark.parametrize("batches", [loader, arrays])
def test_the_training_function_evaluates_when_it_leaves_out_backward(batches):
    def script():
        network, optimizer = made()
        data = loader() if batches is loader else None
        for learns in (True, False, True, False):
            for x, y in data or batches():
                loss = cross_entropy(network(x), y)
                if learns:
                    update(loss, optimizer)
        return network

    run = probed(script, health=False)
    assert len(epochs(run)) == 8 and epochs(run, "eval") == [0] * 4 + [1] * 4


def minimize(optimizer, network, x, y, losses):
    def closure():
        optimizer.clear_grad()
        loss = cross_entropy(network(x), y)
        loss.backward()
        losses.append(loss.item())
        return loss

    return optimizer.step(closure).item()


def test_a_closures_calls_on_a_loaders_batch_are_one_step_with_the_loss_that_it_returns():
    returned = []

    def script():
        network = Net()
        optimizer = paddle.optimizer.LBFGS(0.1, max_iter=3, parameters=network.parameters())
        returned[:] = [minimize(optimizer, network, x, y, []) for x, y in loader(64)]
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == returned and epochs(run, "eval") == []


def test_without_a_loader_each_call_of_a_closure_is_a_training_step():
    losses = []

    def script():
        network = Net()
        optimizer = paddle.optimizer.LBFGS(0.1, max_iter=5, parameters=network.parameters())
        losses.clear()
        x, y = next(arrays())
        for _ in range(8):
            minimize(optimizer, network, x, y, losses)
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []


def reader(count):
    return paddle.batch(lambda: zip(*numbered(count).arrays, strict=True), batch_size=8)


def as_tensors(batches):
    return ([paddle.to_tensor(np.stack(part)) for part in zip(*b, strict=True)] for b in batches)


@pytest.mark.parametrize("validates", [True, False])
def test_a_pass_over_a_batch_reader_is_an_epoch(validates):
    def script():
        network, optimizer = made()
        training, held_out = reader(32), reader(16)
        for _ in range(3):
            train(network, optimizer, as_tensors(training()))
            if validates:
                evaluate(network, as_tensors(held_out()))
        return network

    original = paddle.batch
    run = probed(script)
    assert epochs(run) == [0] * 4 + [1] * 4 + [2] * 4
    assert epochs(run, "eval") == ([0, 0, 1, 1, 2, 2] if validates else [])
    assert paddle.batch is original


def test_a_reader_that_is_read_ahead_marks_no_epoch():
    def script():
        network, optimizer = made()
        batches = list(reader(32)())
        for _ in range(2):
            train(network, optimizer, as_tensors(batches))
        return network

    assert epochs(probed(script)) == [0] * 8


@pytest.mark.parametrize("without_gradients", [True, False])
def test_a_validation_between_forward_and_backward_is_apart(without_gradients):
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for number, (x, y) in enumerate(arrays(64)):
            loss = cross_entropy(network(x), y)
            if number % 3 == 0:
                network.eval()
                with paddle.set_grad_enabled(not without_gradients):
                    for held_out, _ in arrays(16, seed=1):
                        network(held_out)
                network.train()
            losses.append(update(loss, optimizer))
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == losses
    assert epochs(run, "eval") == [0, 0, 1, 1, 2, 2]
    assert run.names() == run.names(mode="eval") == ["seen", "head"]


@pytest.mark.parametrize("validates_first", [True, False])
def test_a_validation_on_the_very_tensor_that_is_trained_on_is_apart(validates_first):
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        x, y = next(arrays())
        for _ in range(5):
            loss = cross_entropy(network(x), y)
            if validates_first:
                evaluate(network, [(x, y)])
            losses.append(update(loss, optimizer))
            if not validates_first:
                evaluate(network, [(x, y)])
        return network

    run = probed(script)
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == list(range(5))


def test_labels_that_the_network_guesses_for_another_loaders_batch_are_part_of_the_step():
    def script():
        network, optimizer = made()
        unlabelled = iter(loader(seed=1))
        for x, y in loader():
            loss = cross_entropy(network(x), y)
            other, _ = next(unlabelled)
            with paddle.no_grad():
                guesses = network(other).argmax(1)
            update(loss + cross_entropy(network(other), guesses), optimizer)
        return network

    run = probed(script)
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []
