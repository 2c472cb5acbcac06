"""Steps that are training without an update of their own, and the epochs of a reader."""

import numpy as np
import paddle
import pytest

from hapi_probe import HealthError, Probe
from tests.loops.automatic.parts import (
    Net,
    arrays,
    assert_true_indices,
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


def held_out_loader():
    return loader(16, seed=1, shuffle=False)


def validating_midway(batches, held_out, losses, without_gradients=True, in_eval_mode=True):
    network, optimizer = made()
    losses.clear()
    for number, (x, y) in enumerate(batches):
        loss = cross_entropy(network(x), y)
        if number % 3 == 0:
            network.eval() if in_eval_mode else None
            with paddle.set_grad_enabled(not without_gradients):
                for other, _ in held_out():
                    network(other)
            network.train()
        optimizer.clear_grad()
        loss.backward()
        optimizer.step()
        losses.append((loss.item(), network.head.weight.grad.numpy()))
    return network


MIDWAY = {
    "two loaders": (lambda: loader(64), held_out_loader),
    "no loader": (lambda: arrays(64), lambda: arrays(16, seed=1)),
    "a loader to validate": (lambda: arrays(64), held_out_loader),
    "a loader to train": (lambda: loader(64), lambda: [(paddle.ones([3, 6]), None)] * 2),
}


@pytest.mark.parametrize("without_gradients", [True, False])
@pytest.mark.parametrize("way", MIDWAY)
def test_a_validation_between_forward_and_backward_is_apart(way, without_gradients):
    (batches, held_out), seen = MIDWAY[way], []
    run = probed(
        lambda: validating_midway(batches(), held_out, seen, without_gradients),
        capture=("outputs", "gradients", "weight_gradients"),
    )
    assert run.metrics()["loss"].tolist() == [loss for loss, _ in seen]
    assert epochs(run) == [0] * 8 and epochs(run, "eval") == [0, 0, 1, 1, 2, 2]
    assert run.metrics("eval")["train_step"].tolist() == [0, 0, 3, 3, 6, 6]
    assert run.names() == run.names(mode="eval") == ["seen", "head"]
    assert run.series("head", "gradients").steps.tolist() == list(range(8))
    for step, (_, gradient) in enumerate(seen):
        np.testing.assert_array_equal(
            run.series("head.weight", "weight_gradients").at(step), gradient
        )
    if way == "two loaders":
        assert_true_indices(run)
        assert_true_indices(run, "eval")


@pytest.mark.parametrize("in_eval_mode", [True, False])
def test_a_validation_in_the_middle_of_a_plain_step_is_apart(in_eval_mode):
    seen = []
    run = probed(
        lambda: validating_midway(loader(1200), held_out_loader, seen, True, in_eval_mode),
        every=1000,
    )
    assert run.metrics()["loss"].tolist() == [loss for loss, _ in seen]
    assert set(run.metrics()["batch_size"]) == {8} and len(epochs(run, "eval")) == 100


def test_a_nan_in_an_interrupted_step_is_stopped_before_its_update():
    data = numbered(64)
    data.arrays[0][25, 1] = np.nan
    probe = Probe("head", out="run", health="stop", check=False, dashboard=False)
    with pytest.raises(HealthError) as raised, probe.attach():
        validating_midway(paddle.io.DataLoader(data, batch_size=8), held_out_loader, [])
    assert (raised.value.finding.step, raised.value.finding.samples) == (3, [25])


def test_an_attack_inside_such_a_validation_is_the_validations():
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for x, y in loader():
            loss = cross_entropy(network(x), y)
            network.eval()
            for other, label in held_out_loader():
                other.stop_gradient = False
                cross_entropy(network(other), label).backward()
                network.clear_gradients()
            network.train()
            losses.append(update(loss, optimizer))
        return network

    run = probed(script, health=False)
    assert run.metrics()["loss"].tolist() == losses and len(epochs(run, "eval")) == 8


@pytest.mark.parametrize("batches", [loader, arrays])
def test_a_model_of_bare_tensors_has_its_steps_and_losses(batches):
    losses, probe = [], Probe(out="run", dashboard=False)
    with probe.attach():
        weight = paddle.zeros([6, 4])
        weight.stop_gradient = False
        (weight * 2).sum().backward()  # no optimizer has it yet
        weight.clear_gradient()
        optimizer = paddle.optimizer.SGD(0.1, parameters=[weight])
        for _ in range(2):
            losses += [update(cross_entropy(x @ weight, y), optimizer) for x, y in batches()]
    assert probe.run.metrics()["loss"].tolist() == losses and epochs(probe.run, "eval") == []
    assert epochs(probe.run) == [0] * 4 + [int(batches is loader)] * 4
    assert (probe.run.findings, probe.run.notes) == ([], [])


@pytest.mark.parametrize("acts", [True, False])
@pytest.mark.parametrize("turns", ["together", "delayed", "alternating"])
def test_two_objectives_never_share_a_column(turns, acts):
    errors, regrets = [], []

    def script():
        actor, for_actor = made(lambda: paddle.nn.Linear(3, 1))
        critic, for_critic = made(lambda: paddle.nn.Linear(4, 1))
        errors.clear(), regrets.clear()
        for number in range(12):
            with paddle.no_grad():
                actor(paddle.randn([1, 3])) if acts else None
            state = paddle.randn([32, 3])
            if turns != "alternating" or number % 2 == 0:
                value = critic(paddle.concat([state, paddle.randn([32, 1])], 1))
                errors.append(update((value - state[:, :1]).square().mean(), for_critic))
            if turns == "together" or number % 2:
                value = critic(paddle.concat([state, actor(state)], 1))
                regrets.append(update(-5 - value.mean(), for_actor))
                for_critic.clear_grad()
        return paddle.nn.LayerList([actor, critic])

    metrics = probed(script, None).metrics()
    columns = {name: metrics[name][~np.isnan(metrics[name])] for name in metrics if "loss" in name}
    assert columns["loss_1"].tolist() == regrets
    assert columns["loss_0"].tolist() in (errors, errors[1:])  # the first step has only `loss`
    assert len(set(np.sign(columns["loss"]))) == 1 and set(metrics["batch_size"]) == {32}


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
        unlabelled = iter(loader(seed=1, shuffle=False))
        for x, y in loader():
            loss = cross_entropy(network(x), y)
            other, _ = next(unlabelled)
            with paddle.no_grad():
                guesses = network(other).argmax(1)
            update(loss + cross_entropy(network(other), guesses), optimizer)
        return network

    run = probed(script)
    assert epochs(run) == [0] * 4 and epochs(run, "eval") == []


def in_a_helper(network, view):
    return network(view)


VIEWS = {
    "generator": lambda network, views: tuple(network(view) for view in views),
    "list": lambda network, views: [network(view).tanh() for view in views if view is not None],
    "helper": lambda network, views: [in_a_helper(network, view) for view in views],
    "map": lambda network, views: map(network, views),
}


@pytest.mark.parametrize("cuts", [False, True])
@pytest.mark.parametrize("way", VIEWS)
def test_without_a_loader_one_lines_calls_for_one_loss_are_one_step(way, cuts):
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for x, _ in arrays():
            anchor, near, far = VIEWS[way](network, [x, x + 1, x + 2])
            anchor = anchor.detach() if cuts else anchor
            losses.append(update((2 * anchor - near - far).square().mean(), optimizer))
        return network

    run = probed(script, "seen")
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []
    np.testing.assert_array_equal(run.series("seen#3").values[:], numbered().arrays[0] + 2)


@pytest.mark.parametrize("rows", [4, 12, 24])
@pytest.mark.parametrize("guesses", [True, False])
def test_two_loaders_with_other_batch_sizes_feed_one_step(rows, guesses):
    losses, validated = [], []

    def script():
        network, optimizer = made()
        network.body.add_sublayer("2", paddle.nn.Dropout(0.2))
        unlabelled = paddle.io.DataLoader(numbered(96, seed=1), batch_size=rows)
        losses.clear()
        for _ in range(2):
            for (x, y), (u, guess) in zip(loader(), unlabelled, strict=False):
                if guesses:
                    with paddle.no_grad():
                        guess = network(u).argmax(1)
                loss = cross_entropy(network(x), y) + cross_entropy(network(u + 0.1), guess)
                losses.append(update(loss, optimizer))
        network.eval()
        with paddle.no_grad():
            validated[:] = [cross_entropy(network(x), y).item() for x, y in loader(16, 2, False)]
        return network

    run = probed(script)
    assert run.status == "finished" and run.metrics()["loss"].tolist() == losses
    assert len((stored := run.metrics("eval"))["step"]) == 2
    assert stored["loss"].tolist() == pytest.approx(validated)


@pytest.mark.parametrize("boundary_first", [True, False])
def test_the_calls_of_a_physics_informed_loss_are_one_training_step(boundary_first):
    losses = []

    def slope(network):
        x = paddle.rand([16, 1])
        x.stop_gradient = False
        return (paddle.grad(network(x), x, create_graph=True)[0] - x.cos()).square().mean()

    def boundary(network):
        return network(paddle.zeros([1, 1])).square().mean()

    def script():
        layers = paddle.nn.Linear(1, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 1)
        network, optimizer = made(lambda: paddle.nn.Sequential(*layers))
        first, second = (boundary, slope) if boundary_first else (slope, boundary)
        losses[:] = [update(first(network) + second(network), optimizer) for _ in range(6)]
        return network

    run = probed(script, [])
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []


def test_an_actor_that_acts_with_gradients_on_trains_in_one_step_with_its_critic():
    def script():
        (actor, of_actor), (critic, of_critic) = made(), made(lambda: paddle.nn.Linear(6, 1))
        for _ in range(3):
            for x, _ in arrays(16):
                actor(x[:1]).numpy()
            for x, y in arrays(32):
                losses = cross_entropy(actor(x), y), critic(x).square().mean()
                update(losses[0], of_actor)
                update(losses[1], of_critic)
        return actor

    run = probed(script)
    assert (len(epochs(run)), len(epochs(run, "eval"))) == (12, 6)


def test_optimizers_that_take_turns_on_two_loaders_have_their_own_columns():
    losses = []

    def script():
        network = Net()
        body, head = (
            paddle.optimizer.SGD(0.1, n.parameters()) for n in (network.body, network.head)
        )
        losses.clear()
        for (x, y), (u, v) in zip(loader(), loader(seed=1, shuffle=False), strict=True):
            losses.append(update(cross_entropy(network(x), y), body))
            network.clear_gradients()
            losses.append(update(100 + cross_entropy(network(u), v), head))
            network.clear_gradients()
        return network

    stored = probed(script).metrics()
    assert stored["loss"][::2].tolist() == losses[::2] and np.isnan(stored["loss"][1::2]).all()
    assert stored["loss_1"][1::2].tolist() == losses[1::2]
