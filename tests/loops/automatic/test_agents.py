"""Target networks belong to their training step, and an agent's acting is one pass."""

import copy
import itertools

import numpy as np
import paddle
import pytest
from paddle import nn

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
mse = nn.functional.mse_loss


class Critic(nn.Layer):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(10, 1)

    def forward(self, pair):
        return self.value(pair)


def pair(state, action):
    return paddle.concat([state, action], 1)


def act(network, rows=1):
    with paddle.no_grad():
        network(paddle.randn([rows, 6])).numpy()


def known(values):
    return values[~np.isnan(values)].tolist()


@pytest.mark.parametrize(
    ("acts", "delay", "detaches"), [*itertools.product([0, 1], [1, 2], [False]), (1, 1, True)]
)
def test_target_networks_are_part_of_the_step_and_each_loss_has_a_column(acts, delay, detaches):
    def script():
        (actor, for_actor), (critic, for_critic) = made(), made(Critic)
        old_actor, *old_critics = map(copy.deepcopy, (actor, critic, critic))
        errors[:], regrets[:], actions[:] = [], [], []
        for step in range(6):
            if acts:
                act(actor)
            state, action, after = (
                paddle.randn([16, 6]),
                paddle.randn([16, 4]),
                paddle.randn([16, 6]),
            )
            with paddle.set_grad_enabled(detaches):
                next_action = old_actor(after).clip(-1, 1)
                target = paddle.minimum(*[each(pair(after, next_action)) for each in old_critics])
            for_critic.clear_grad()
            errors.append(update(mse(critic(pair(state, action)), target.detach()), for_critic))
            if step % delay == delay - 1:
                actions.append((chosen := actor(state)).numpy())
                regrets.append(update(-critic(pair(state, chosen)).mean(), for_actor))
        return actor

    errors, regrets, actions = [], [], []
    run = probed(script, layers="head")
    assert run.metrics()["loss_0"].tolist() == pytest.approx(errors)
    assert known(run.metrics()["loss_1"]) == pytest.approx(regrets)
    np.testing.assert_array_equal(run.series("head").values[:], np.concatenate(actions))
    assert epochs(run, "eval") == [0] * 6 * acts


@pytest.mark.parametrize("acts", [False, True])
@pytest.mark.parametrize("kind", ["target", "double", "alone"])
def test_values_of_the_next_state_are_no_evaluation(kind, acts):
    def script():
        network, optimizer = made()
        old = network if kind == "alone" else copy.deepcopy(network)
        losses.clear()
        for _ in range(5):
            if acts:
                act(network)
            state, after = paddle.randn([16, 6]), paddle.randn([16, 6])
            with paddle.no_grad():
                best = network(after).argmax(1, keepdim=True) if kind == "double" else None
                values = old(after)
                target = values.max(1) if best is None else values.take_along_axis(best, 1)[:, 0]
            losses.append(update(mse(network(state)[:, 0], target), optimizer))
        return network

    losses = []
    run = probed(script, layers=None)
    assert run.metrics()["loss"].tolist() == pytest.approx(losses)
    assert epochs(run, "eval") == [0] * 5 * acts


def test_acting_is_one_pass_until_another_evaluation_or_epoch():
    def script():
        network, optimizer = made()
        for epoch in range(3):
            for x, y in arrays(24):
                with paddle.no_grad():
                    network.forward(x[:1]).numpy()
                if epoch:
                    update(cross_entropy(network(x), y), optimizer)
        for _ in range(2):
            act(network)
        return network

    run = probed(script)
    assert epochs(run, "eval") == [0] * 3 + [1] * 3 + [2] * 3 + [3] * 2
    assert run.epochs("eval")["dataset"].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("is_acting", [False, True])
def test_acting_in_several_environments_is_one_pass_unlike_a_small_validation(
    is_acting,
):
    def script():
        (network, optimizer), held_out = made(), np.ones([3, 6], "float32")
        for _epoch in range(2):
            for x, y in arrays(80):
                with paddle.no_grad():
                    network(x[:3] if is_acting else paddle.to_tensor(held_out)).numpy()
                update(cross_entropy(network(x), y), optimizer)
        return network

    assert epochs(probed(script), "eval") == ([0] * 10 + [1] * 10 if is_acting else [*range(20)])


def test_acting_with_gradients_left_on_is_no_part_of_the_update():
    def script():
        (actor, for_actor), (critic, for_critic) = made(), made(Critic)
        old_critic = copy.deepcopy(critic)
        for _ in range(4):
            actor(paddle.randn([1, 6])).numpy()
            state, after = paddle.randn([8, 6]), paddle.randn([8, 6])
            with paddle.no_grad():
                target = old_critic(pair(after, actor(after)))
            for_critic.clear_grad()
            update(mse(critic(pair(state, paddle.randn([8, 4]))), target), for_critic)
            update(-critic(pair(state, actor(state))).mean(), for_actor)
        return actor

    run = probed(script, layers=None)
    assert run.metrics()["batch_size"].tolist() == [8] * 4 and epochs(run, "eval") == [0] * 4


def test_a_rollouts_last_call_trains_although_an_unused_one_follows():
    def script():
        network, optimizer = made()
        for _ in range(2):
            values = []
            for _ in range(3):
                values.append(network(paddle.randn([2, 6])))
            last = network(paddle.randn([2, 6])).detach()
            update((paddle.stack(values) - last).square().mean(), optimizer)
        return network

    run = probed(script, layers=None)
    assert len(epochs(run)) == 6 and epochs(run, "eval") == []


@pytest.mark.parametrize(("rows", "calls"), [(1, 3), (2, 1), (8, 1)])
def test_a_validation_in_numpy_is_a_pass_each_time(rows, calls):
    def script():
        network, optimizer = made()
        for step, (x, y) in enumerate(arrays(48)):
            update(cross_entropy(network(x), y), optimizer)
            if step % 2 and calls == 1:
                act(network, rows)
            elif step % 2:
                for _ in range(calls):
                    act(network, rows)
        return network

    run = probed(script)
    assert epochs(run, "eval") == np.repeat([0, 1, 2], calls).tolist() and len(epochs(run)) == 6


def each_in_numpy(network):
    act(network, 5)
    act(network, 3)


def both_before_any_figure(network):
    with paddle.no_grad():
        held_out = network(paddle.randn([5, 6]))
        paddle.concat([held_out, network(paddle.randn([3, 6]))])


@pytest.mark.parametrize("evaluate", [each_in_numpy, both_before_any_figure])
def test_two_datasets_stay_apart_where_training_makes_two_calls(evaluate):
    def script():
        network, optimizer = made()
        for x, _ in arrays(24):
            first = network(x)
            update(mse(first, network(x + 1)), optimizer)
            evaluate(network)
        return network

    assert probed(script).metrics("eval")["batch_size"].tolist() == [5, 3] * 3


def test_a_validation_in_numpy_before_each_step_is_no_target():
    def script():
        network, optimizer = made()
        for x, y in arrays(24):
            act(network, 8)
            update(cross_entropy(network(x), y), optimizer)
        return network

    assert epochs(probed(script), "eval") == [0, 1, 2]


@pytest.mark.parametrize("switches", [False, True])
def test_a_first_validation_of_the_training_batchs_size_is_no_target(switches):
    def script():
        network, optimizer = made()
        (x, y), (held_out, labels) = arrays(16)
        losses.clear()
        for _ in range(3):
            network.eval() if switches else None
            with paddle.no_grad():
                losses.append(cross_entropy(network(held_out), labels).item())
            network.train()
            update(cross_entropy(network(x), y), optimizer)
        return network

    losses = []
    assert probed(script).metrics("eval")["loss"].tolist() == pytest.approx(losses)


@pytest.mark.parametrize("batches", [loader, arrays])
def test_models_that_train_in_turn_on_each_batch_have_their_own_losses(batches):
    def script():
        models = [made(), made()]
        losses[:] = [
            [update(cross_entropy(network(x), y), optimizer) for network, optimizer in models]
            for x, y in batches()
        ]
        return models[0][0]

    losses = []
    found = probed(script).metrics()
    np.testing.assert_allclose(np.stack([found["loss_0"], found["loss_1"]], 1), losses, rtol=1e-6)


def test_models_that_train_in_turn_on_their_own_batches_have_their_own_columns():
    def script():
        models = [made(), made(), made()]
        losses[:] = [
            update(cross_entropy(network(x), y), optimizer)
            for (network, optimizer), (x, y) in zip(itertools.cycle(models), arrays(72))
        ]
        return models[0][0]

    losses = []
    found = probed(script).metrics()
    assert known(found["loss"]) == pytest.approx(losses[::3]) and len(found["loss"]) == 9
    assert known(found["loss_2"]) == pytest.approx(losses[2::3])


def test_models_that_train_one_after_another_on_one_tensor_share_the_column():
    def script():
        x, y = map(paddle.to_tensor, numbered().arrays)
        losses.clear()
        for network, optimizer in [made(), made()]:
            for _ in range(3):
                losses.append(update(cross_entropy(network(x), y), optimizer))
        return network

    losses = []
    assert probed(script).metrics()["loss"].tolist() == pytest.approx(losses)


def test_a_validation_of_three_calls_is_one_step():
    def script():
        network, optimizer = made(Net)
        trained, held_out = paddle.randn([3, 16, 6]), paddle.randn([3, 5, 6])

        def loss_of(data):
            anchor = network(data[0])
            near = network(data[1])
            return nn.functional.triplet_margin_loss(anchor, near, network(data[2]))

        losses.clear()
        for _ in range(3):
            update(loss_of(trained), optimizer)
            with paddle.no_grad():
                losses.append(loss_of(held_out).item())
        return network

    losses = []
    run = probed(script)
    assert run.metrics("eval")["loss"].tolist() == pytest.approx(losses)
    assert epochs(run, "eval") == [0, 1, 2]


def test_a_graph_network_validates_on_its_training_tensor_without_eval():
    def script():
        network, optimizer = made()
        x, y = map(paddle.to_tensor, numbered().arrays)
        losses.clear()
        for _epoch in range(3):
            update(cross_entropy(network(x)[:20], y[:20]), optimizer)
            with paddle.no_grad():
                losses.append(cross_entropy(network(x)[20:], y[20:]).item())
        return network

    losses = []
    assert probed(script).metrics("eval")["loss"].tolist() == pytest.approx(losses)


def test_two_cells_that_are_unrolled_side_by_side_are_one_step():
    def script():
        cell, optimizer = made(lambda: nn.GRUCell(6, 4))
        target = copy.deepcopy(cell)
        losses.clear()
        for _ in range(4):
            state = wanted = paddle.zeros([8, 4])
            for x in paddle.randn([3, 8, 6]):
                _, state = cell(x + 0, state)
                _, wanted = target(x + 1, wanted)
            losses.append(update(mse(state, wanted.detach()), optimizer))
        return cell

    losses = []
    run = probed(script, layers=[], every=50)
    assert run.metrics()["loss"].tolist() == losses and epochs(run, "eval") == []


def test_a_batch_is_one_step_although_a_network_is_in_eval_mode_for_one_of_its_objectives(capsys):
    def script():
        (encoder, for_codes), (critic, for_critic) = made(), made(lambda: nn.Linear(4, 1))
        for_fakes = paddle.optimizer.AdamW(0.01, parameters=encoder.parameters())
        losses.clear()
        for x, y in loader():
            first = update(cross_entropy(encoder(x), y), for_codes)
            encoder.eval()
            second = update(critic(encoder(x).detach()).square().mean(), for_critic)
            encoder.train()
            losses.append([first, second, update(critic(encoder(x)).square().mean(), for_fakes)])
            for_critic.clear_grad()
        return encoder

    losses = []
    found = probed(script).metrics()
    np.testing.assert_allclose(np.stack([found[f"loss_{n}"] for n in range(3)], 1), losses, 1e-6)
    assert capsys.readouterr().err.count("AdamW") == 3


def test_one_state_is_one_sample_where_the_policy_returns_a_distribution():
    class Policy(Net):
        def forward(self, state):
            return paddle.distribution.Categorical(super().forward(state).exp())

    def script():
        policy, optimizer = made(Policy)
        for state in paddle.randn([3, 6]):
            update(-policy(state).entropy().sum(), optimizer)
        return policy

    assert probed(script, layers=[]).metrics()["batch_size"].tolist() == [1, 1, 1]
