"""An evaluation's steps and epochs are the script's, with a DataLoader and without one."""

import numpy as np
import paddle
import pytest
from paddle import nn

from hapi_probe.loops.automatic import turns
from tests.loops.automatic.parts import (
    Net,
    arrays,
    cross_entropy,
    epochs,
    evaluate,
    loader,
    made,
    probed,
    train,
    update,
)

pytestmark = pytest.mark.compat

accuracy = paddle.metric.accuracy


def in_order(count, seed):
    return loader(count, seed, shuffle=False)


both_feeds = pytest.mark.parametrize("feed", [in_order, arrays])


def validated(feed, validate, **options):
    """The run of two epochs that end with `validate`, and the figures that it returned."""
    printed = []

    def script():
        network, optimizer = made()
        printed.clear()
        for epoch in range(2):  # noqa: B007
            train(network, optimizer, feed(16, 0))
            network.eval()
            with paddle.no_grad():
                printed.extend(validate(network))
        return network

    return probed(script, **options), printed


def mean_loss(network, batches):
    return np.mean([cross_entropy(network(x), y).item() for x, y in batches])


def side_by_side(feed):
    def validate(network):
        losses = []
        for (x, y), (u, v) in zip(feed(24, 1), feed(32, 2), strict=False):
            first = cross_entropy(network(x), y).item()
            losses.append((first, cross_entropy(network(u), v).item()))
        return np.mean(losses, 0)

    return validate


@both_feeds
def test_two_datasets_that_take_turns_are_a_pass_each(feed):
    run, printed = validated(feed, side_by_side(feed))
    table = run.epochs("eval")
    assert table["loss"] == pytest.approx(printed)
    assert (table["dataset"].tolist(), table["train_epoch"].tolist()) == ([0, 1] * 2, [0, 0, 1, 1])
    seen = run.series("seen", mode="eval").select(epoch=1).values[:]
    assert np.array_equal(seen, np.concatenate([x for x, _ in arrays(32, 2)])[:24])


@both_feeds
def test_turns_too_long_to_hold_are_never_mixed_and_have_a_note(feed, monkeypatch):
    monkeypatch.setattr(turns, "_MOST_WAITING", 1)
    run, printed = validated(feed, side_by_side(feed))
    table = run.metrics("eval")
    for number in (0, 1):
        own = table["loss"][table["dataset"] == number].reshape(2, 3)
        assert own.mean(1) == pytest.approx(printed[number::2])
    assert [note for note in run.notes if "took turns" in note]


def test_two_metrics_that_take_turns_have_their_own_totals():
    def validate(network):
        clean, noisy = paddle.metric.Precision(), paddle.metric.Precision()
        for x, y in arrays(24, 1):
            clean.update((network(x)[:, :1] > 0).astype("float32"), y % 2)
            noisy.update((network(x + 1)[:, 1:2] > 0).astype("float32"), y % 2)
        return clean.accumulate(), noisy.accumulate()

    run, printed = validated(arrays, validate)
    assert run.epochs("eval")["precision"] == pytest.approx(printed)


@both_feeds
@pytest.mark.parametrize("count", [8, 24])
def test_each_checkpoint_has_a_pass(feed, count):
    def validate(network):
        for _ in range(2):
            network.set_state_dict(Net().state_dict())
            yield mean_loss(network, feed(count, 1))

    run, printed = validated(feed, validate)
    assert run.epochs("eval")["loss"] == pytest.approx(printed)
    assert set(run.epochs("eval")["dataset"]) == {0}


def test_each_model_and_each_setting_has_a_pass():
    def validate(network):
        for model in (network, Net()):
            model.eval()
            for noise in (0.0, 0.5):
                yield mean_loss(model, [(x + noise, y) for x, y in arrays(24, 1)])

    run, printed = validated(arrays, validate)
    assert run.epochs("eval")["loss"] == pytest.approx(printed)


def test_splits_that_a_loop_names_are_datasets():
    def validate(network):
        for split in ("valid", "test"):
            yield mean_loss(network, arrays(24, len(split)))

    run, printed = validated(arrays, validate)
    assert run.epochs("eval")["loss"] == pytest.approx(printed)
    assert run.epochs("eval")["dataset"].tolist() == [0, 1, 0, 1]


def test_shards_and_files_are_one_pass():
    def validate(network):
        yield np.mean([mean_loss(network, arrays(16, len(name))) for name in ("val/a", "val/bb")])

    run, printed = validated(arrays, validate)
    assert run.epochs("eval")["loss"] == pytest.approx(printed)


def on_two_lines(network, x):
    plain = network(x)
    return (plain + network(x + 0.3)) / 2


def summed(network, x):
    total = 0
    for shift in np.linspace(0, 1, 10):
        total = total + nn.functional.softmax(network(x + shift))
    return total


def in_two_loops(network, x):
    views = []
    for scale in (0.5, 1.0):
        for shift in (0, 1):
            views.append(network(x * scale + shift))
    return paddle.stack(views).mean(0)


def stacked(network, x):
    return paddle.stack([network(x + shift) for shift in (0, 0.3, 0.6)]).mean(0)


@both_feeds
@pytest.mark.parametrize("predict", [on_two_lines, summed, in_two_loops, stacked])
def test_the_views_of_a_batch_are_one_step(feed, predict):
    predictions = []

    def validate(network):
        scores = []
        for x, y in feed(24, 1):
            scores.append(accuracy(averaged := predict(network, x), y).item())
            predictions.extend(averaged.numpy().argmax(1))
        return [np.mean(scores)]

    run, printed = validated(feed, validate)
    assert epochs(run, "eval") == [0, 0, 0, 1, 1, 1]
    assert run.epochs("eval")["acc"] == pytest.approx(printed)
    assert run.samples("eval")["prediction"].tolist() == predictions[-48:]
    assert len(run.series("seen#2", mode="eval").values) == 48


@pytest.mark.parametrize("scored", ["whole", "last"])
def test_batches_that_are_collected_stay_steps(scored):
    def validate(network):
        outputs, labels = [], []
        for x, y in arrays(24, 1):
            outputs.append(network(x))
            labels.append(y)
        if scored == "last":
            return [accuracy(outputs[-1], y).item()]
        return [accuracy(paddle.concat(outputs), paddle.concat(labels)).item()]

    run, printed = validated(arrays, validate)
    assert epochs(run, "eval") == [0, 0, 0, 1, 1, 1]
    stored = run.epochs("eval")["acc"] if scored == "whole" else run.metrics("eval")["acc"][2::3]
    assert stored == pytest.approx(printed)


class Cell(nn.Layer):
    def __init__(self):
        super().__init__()
        self.seen, self.cell, self.head = nn.Identity(), nn.GRUCell(6, 5), nn.Linear(5, 4)

    def forward(self, x, state):
        output, state = self.cell(self.seen(x), state)
        return self.head(output), state


def decoded(network, x, y, state):
    loss = 0
    for time in range(3):
        scores, state = network(x + time, state)
        loss = loss + cross_entropy(scores, y)
    return loss, state


def decoded_again(network, x, y, state):
    total = 0
    for time in range(3):
        scores, state = network(x + time, state)
        total += cross_entropy(scores, y)
    return total, state


@both_feeds
@pytest.mark.parametrize("decode", [decoded, decoded_again])
@pytest.mark.parametrize("keeps_state", [False, True])
def test_a_decoding_loop_is_one_step_as_in_training(feed, decode, keeps_state):
    printed = []

    def script():
        (network, optimizer), state = made(Cell), paddle.zeros([8, 5])
        for x, y in feed(16, 0):
            update(decoded(network, x, y, state)[0], optimizer)
        network.eval()
        printed.clear()
        with paddle.no_grad():
            for x, y in feed(24, 1):
                loss, last = decode(network, x, y, state)
                printed.append(loss.item())
                state = last if keeps_state else state
        return network

    assert probed(script).metrics("eval")["loss"] == pytest.approx(printed)


def test_a_running_total_is_no_steps_loss():
    def total_of(network, batches):
        total = paddle.zeros([])
        for x, _ in batches:
            loss = (network(x) - x[:, :4]).square().mean()
            total = total + loss
        return total

    def script():
        network, optimizer = made()
        for _ in range(2):
            update(total_of(network, arrays(24)), optimizer)
        network.eval()
        with paddle.no_grad():
            total_of(network, arrays(24, 1))
        return network

    run = probed(script)
    assert epochs(run, "eval") == [0, 0, 0] and "loss" not in run.metrics("eval")
    assert [note for note in run.notes if "no loss" in note]


def with_weights_swapped(network):
    weights = Net().state_dict()
    for x, y in arrays(24, 1):
        network.set_state_dict(weights)
        yield cross_entropy(network(x), y).item()


def with_a_scale_for_each_series(network):
    for series, scale in ((list(arrays(16, 1)), 0.5), (list(arrays(16, 2)), 2.0)):
        for x, y in series:
            yield cross_entropy(network(x * scale), y).item()


def with_each_view_scored(network):
    for x, y in arrays(24, 1):
        for scale in (0.5, 2.0):
            for sign in (1, -1):
                yield cross_entropy(network(x * scale * sign), y).item()


def with_an_expert_for_each_batch(network):
    experts = network, Net()
    experts[1].eval()
    for number, (x, y) in enumerate(arrays(32, 1)):
        yield cross_entropy(experts[number % 2](x), y).item()


@pytest.mark.parametrize(
    "losses",
    [
        with_weights_swapped,
        with_a_scale_for_each_series,
        with_each_view_scored,
        with_an_expert_for_each_batch,
    ],
)
def test_what_changes_from_batch_to_batch_begins_no_pass(losses):
    run, printed = validated(arrays, losses)
    assert run.metrics("eval")["loss"] == pytest.approx(printed)
    assert run.epochs("eval")["loss"] == pytest.approx(np.reshape(printed, (2, -1)).mean(1))


@pytest.mark.parametrize("gather", [paddle.concat, paddle.stack])
def test_one_loss_of_a_whole_pass_joins_no_steps(gather):
    def validate(network):
        outputs, labels = [], []
        for x, y in arrays(24, 1):
            outputs.append(network(x))
            labels.append(y)
        (scores := gather(outputs).reshape([24, 4]))[:8].argmax(1)  # a few are shown
        return [cross_entropy(scores, paddle.concat(labels)).item()]

    run, _ = validated(arrays, validate)
    assert epochs(run, "eval") == [0, 0, 0, 1, 1, 1] and "loss" not in run.metrics("eval")


def test_a_stream_that_scores_each_call_has_a_step_for_each():
    printed = []

    def script():
        (network, optimizer), state = made(Cell), paddle.zeros([8, 5])
        for x, y in arrays(16, 0):
            update(decoded(network, x, y, state)[0], optimizer)
        network.eval()
        printed.clear()
        with paddle.no_grad():
            for x, y in arrays(32, 1):
                scores, state = network(x, state)
                printed.append(cross_entropy(scores, y).item())
        return network

    assert probed(script).metrics("eval")["loss"] == pytest.approx(printed)


@both_feeds
def test_a_penalty_may_be_added_on_another_line_than_in_training(feed):
    printed = []

    def script():
        network, optimizer = made()
        weight = network.head.weight
        for x, y in feed(16, 0):
            update(cross_entropy(network(x), y) + 0.1 * (weight**2).sum(), optimizer)
        network.eval()
        printed.clear()
        with paddle.no_grad():
            for x, y in feed(24, 1):
                printed.append((cross_entropy(network(x), y) + 0.1 * (weight**2).sum()).item())
        return network

    assert probed(script).metrics("eval")["loss"] == pytest.approx(printed)


def test_an_evaluation_weights_a_graph_by_the_nodes_that_are_scored():
    def validate(network):
        hits = 0
        for seeds, (x, _) in zip((7, 2), arrays(16, 1), strict=True):
            scores = paddle.gather(network(x), paddle.arange(seeds))
            labels = paddle.to_tensor((scores.numpy().argmax(1)[:, None] + (seeds == 2)) % 4)
            hits += accuracy(scores, labels).item() * seeds
        return [hits / 9]

    run, printed = validated(arrays, validate)
    assert run.metrics("eval")["batch_size"].tolist() == [7, 2] * 2
    assert run.epochs("eval")["acc"] == pytest.approx(printed)


@both_feeds
def test_an_accuracy_of_a_few_rows_is_weighted_by_those_and_the_loss_is_not(feed):
    losses = []

    def script():
        network, optimizer = made()
        losses.clear()
        for rows, (x, y) in zip((7, 1, 2), feed(24, 0), strict=True):
            scores = network(x)
            labels = paddle.to_tensor((scores.numpy().argmax(1)[:rows, None] + (rows < 7)) % 4)
            accuracy(scores[:rows], labels)
            losses.append(update(cross_entropy(scores, y), optimizer))
        return network

    table = probed(script, every=100).epochs()
    assert [*table["acc"], *table["loss"]] == pytest.approx([0.7, np.mean(losses)])


def test_a_sampling_schedule_is_one_pass():
    def validate(network):
        for noise in (0.9, 0.5, 0.1):
            evaluate(network, [(x * noise, y) for x, y in arrays(16, 1)])
        return []

    assert epochs(validated(arrays, validate)[0], "eval") == [0] * 6 + [1] * 6


def test_a_call_on_toy_input_takes_no_batch_that_was_only_looked_at():
    def script():
        next(iter(batches := loader()))
        nn.Linear(3, 1)(paddle.ones([1, 3]))
        network, optimizer = made()
        train(network, optimizer, batches)
        return network

    assert probed(script).metrics("eval")["batch_size"].tolist() == [1]


def test_checkpoints_that_are_scored_in_numpy_have_a_pass_each():
    def validate(network):
        for _ in range(2):
            network.set_state_dict(Net().state_dict())
            yield evaluate(network, arrays(16, 1))

    assert epochs(validated(arrays, validate)[0], "eval") == [0, 0, 1, 1, 2, 2, 3, 3]
