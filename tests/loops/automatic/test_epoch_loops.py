"""Without a DataLoader, the epochs are those that the script's own loop counts."""

import itertools
import textwrap
import weakref

import numpy as np
import paddle
import pytest

from hapi_probe import HealthWarning, Probe
from tests.loops.automatic import parts
from tests.loops.automatic.parts import arrays, epochs, evaluate, made, probed, train

pytestmark = pytest.mark.compat

STEP = "losses.append(train(network, optimizer, arrays(16)))"
BY_TWO, ONE = [0, 0, 1, 1, 2, 2], [0] * 6
LOOPS = {
    f"for epoch in range(1, 4): {STEP}": BY_TWO,
    f"for epoch_id, _ in enumerate('abc'): {STEP}": BY_TWO,
    f"for pass_id in range(3): {STEP}": BY_TWO,
    f"for i in range(NUM_EPOCHS): {STEP}": BY_TWO,
    f"for i in range(NUM_EPOCHS):\n  for i in [0]: {STEP}": ONE,
    f"for e in range(3): {STEP}": BY_TWO,
    f"for epoch in [0]:\n  for e in range(3): {STEP}": ONE,
    f"for step in range(3): {STEP}": ONE,
    f"for i in range(steps_per_epoch): {STEP}": ONE,
    f"for i in range(NUM_EPOCHS * one): {STEP}": ONE,
    f"for epoch in range(3): pass\nfor i in range(3): {STEP}": ONE,
    "for epoch in range(3): losses.append(train(network, optimizer, loader(16)))": BY_TWO,
}


@pytest.mark.parametrize("is_in_a_function", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_epochs_are_the_scripts(loop, is_in_a_function):
    source = f"def main():\n{textwrap.indent(loop, '  ')}\nmain()" if is_in_a_function else loop
    names = vars(parts) | {"NUM_EPOCHS": 3, "steps_per_epoch": 3, "one": 1}

    def script():
        names["losses"], (names["network"], names["optimizer"]) = [], made()
        exec(source, names)
        return names["network"]

    run = probed(script)
    assert epochs(run) == LOOPS[loop]
    means = np.reshape(names["losses"], (LOOPS[loop][-1] + 1, -1)).mean(1)
    assert run.epochs("train")["loss"] == pytest.approx(means)


def test_an_evaluation_names_the_epoch_that_it_follows():
    def script():
        network, optimizer = made()
        for epoch in range(4):
            train(network, optimizer, arrays(8))
            if epoch % 2:
                evaluate(network, arrays(16, 1))
        return network

    assert probed(script).epochs("eval")["train_epoch"].tolist() == [1, 3]


def test_reading_the_counter_holds_no_variable_and_changes_no_dict():
    def drops(network, optimizer):
        large = np.zeros(9)
        held = weakref.ref(large)
        for _epoch in range(2):
            train(network, optimizer, arrays(8))
        del large
        return held() is None

    def notes_its_arguments(network, optimizer):
        given = locals()
        for _epoch in range(2):
            train(network, optimizer, arrays(8))
        return list(given)

    bare = notes_its_arguments(*made())
    with Probe(out="run", dashboard=False, check=False).attach(verbose=0):
        assert drops(*made()) and notes_its_arguments(*made()) == bare


def test_the_rules_count_epochs_of_several_steps():
    with (probe := Probe(out="run", dashboard=False, check=False)).attach(verbose=0):
        network, schedule = parts.Net(), paddle.optimizer.lr.CosineAnnealingDecay(0.01, T_max=4)
        optimizer = paddle.optimizer.Adam(schedule, parameters=network.parameters())
        with pytest.warns(HealthWarning, match="schedule-too-fast"):
            for _epoch in range(4):
                for batch in arrays(8 * 30):
                    train(network, optimizer, [batch])
                    schedule.step()
    assert "stepped 30 times in an epoch" in probe.run.findings[0].message


def cycled(batches):
    while True:
        yield from batches


@pytest.mark.parametrize("draws", ["anew", "cycled"])
@pytest.mark.parametrize("use", ["first", "last", "together", "after a teacher"])
def test_the_loader_of_the_for_loop_counts_the_epochs(draws, use):
    def script():
        network, optimizer = made()
        outer, other = parts.loader(), parts.loader(24, seed=1, shuffle=False)
        endless, teacher = cycled(other), parts.Net()
        for _ in range(3):
            for x, y in outer:
                drawn = next(iter(other) if draws == "anew" else endless)
                if use == "after a teacher":
                    with paddle.no_grad():
                        teacher(x + 1)
                if use in ("together", "after a teacher"):
                    loss = parts.cross_entropy(network(drawn[0] * 1), drawn[1])
                    parts.update(loss + parts.cross_entropy(network(x * 1), y), optimizer)
                else:
                    train(
                        network, optimizer, [drawn, (x, y)] if use == "first" else [(x, y), drawn]
                    )
        return network

    run, steps = probed(script), 8 if use in ("first", "last") else 4
    assert epochs(run) == [0] * steps + [1] * steps + [2] * steps
    assert set(run.metrics()["batch_size"]) == {8}


def test_a_pass_that_is_begun_for_each_batch_is_no_epoch():
    def script():
        (network, optimizer), batches = made(), parts.loader()
        for _epoch in range(2):
            for _ in range(3):
                train(network, optimizer, [next(iter(batches))])
        return network

    assert epochs(probed(script)) == [0, 0, 0, 1, 1, 1]


def test_a_step_that_draws_its_batch_after_its_first_call_is_in_that_loaders_epoch():
    def script():
        (generator, of_generator), (critic, of_critic) = (
            made(lambda: paddle.nn.Linear(2, 6)),
            made(),
        )
        data = parts.loader()
        for _ in range(2):
            batches = iter(data)
            for _ in range(4):
                fakes = generator(paddle.randn([8, 2]))
                real, _ = next(batches)
                (critic(real) - critic(fakes)).square().mean().backward()
                for optimizer in of_generator, of_critic:
                    optimizer.step()
                    optimizer.clear_grad()
        return critic

    assert epochs(probed(script, [])) == [0] * 4 + [1] * 4


@pytest.mark.parametrize("cycle", [itertools.cycle, cycled])
@pytest.mark.parametrize("cycled_first", [True, False])
def test_a_short_loader_that_is_cycled_in_a_zip_counts_no_epochs(cycle, cycled_first):
    def script():
        network, optimizer = made()
        long, short = parts.loader(48, shuffle=False), parts.loader(16, seed=1, shuffle=False)
        for _ in range(2):
            loaders = (cycle(short), long) if cycled_first else (long, cycle(short))
            for (x, y), (u, v) in zip(*loaders, strict=False):
                loss = parts.cross_entropy(network(u), v) + parts.cross_entropy(network(x), y)
                parts.update(loss, optimizer)
        return network

    assert epochs(probed(script, health=False)) == [0] * 6 + [1] * 6


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("batches", [parts.loader, arrays])
def test_samples_that_are_drawn_after_an_epoch_are_no_part_of_the_next(batches, has_gradients):
    def script():
        encoder, decoder = parts.Net(), paddle.nn.Linear(4, 6)
        weights = [*encoder.parameters(), *decoder.parameters()]
        optimizer, data = paddle.optimizer.SGD(0.1, parameters=weights), parts.loader()
        for _epoch in range(3):
            for x, _ in data if batches is parts.loader else arrays():
                parts.update((decoder(encoder(x)) - x).square().mean(), optimizer)
            with paddle.set_grad_enabled(has_gradients):
                decoder(paddle.ones([8, 4])).numpy()
        return decoder

    run = probed(script, [])
    assert epochs(run) == [0] * 4 + [1] * 4 + [2] * 4 and epochs(run, "eval") == [0, 1, 2]


def test_a_readers_batch_counts_its_samples_although_they_are_flattened():
    def script():
        network, optimizer = made()
        reader = paddle.batch(lambda: iter(np.ones((10, 3, 6), "float32")), 4)
        for rows in reader():
            tokens = paddle.to_tensor(np.concatenate(rows))
            parts.update(network(tokens).square().mean(), optimizer)
        return network

    assert probed(script).metrics()["batch_size"].tolist() == [4, 4, 2]


def test_a_readers_batch_that_is_split_over_several_steps_begins_no_epoch():
    def script():
        network, optimizer = made()
        reader = paddle.batch(lambda: iter(np.ones((8, 6), "float32")), 4)
        for _ in range(2):
            for rows in reader():
                for half in paddle.to_tensor(np.stack(rows)).split(2):
                    network(half).square().mean().backward()
                optimizer.step()
                optimizer.clear_grad()
        return network

    assert epochs(probed(script)) == [0] * 4 + [1] * 4


def test_the_episodes_of_a_validation_are_one_pass():
    def script():
        network, optimizer = made()
        for _epoch in range(2):
            train(network, optimizer, arrays(16))
            for ep in range(3):
                evaluate(network, arrays(8, seed=ep))
        return network

    assert epochs(probed(script), "eval") == [0, 0, 0, 1, 1, 1]
