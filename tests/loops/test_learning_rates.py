"""In a loop of the user's, `lr` is the learning rate that the step's update used."""

import numpy as np
import paddle
import pytest

from hapi_probe import Probe
from tests.loops.automatic.parts import Net, arrays, cross_entropy, made, probed, train, update

pytestmark = pytest.mark.compat


def test_the_learning_rate_is_the_one_that_the_update_used():
    def script():
        network, optimizer = made()
        for step, (x, y) in enumerate([*arrays()] * 10):
            loss = cross_entropy(network(x), y)
            optimizer.set_lr(0.01 / (step + 1))
            update(loss, optimizer)
        return network

    rates = probed(script, layers=None, every=50).metrics()["lr"]
    assert rates.tolist() == pytest.approx(0.01 / np.arange(1, 41))


def test_a_learning_rate_that_the_script_logs_is_kept():
    probe, (network, optimizer) = Probe(out="run", dashboard=False, check=False), made()
    with probe.attach(network, optimizer):
        for x, y in [*arrays()] * 10:
            with probe.step() as step:
                step.log(lr=0.5)
                update(cross_entropy(network(x), y), optimizer)
    assert probe.run.metrics()["lr"].tolist() == [0.5] * 40


@pytest.mark.parametrize("kind", ["beside an unused one", "LookAhead", "LBFGS"])
def test_it_is_that_of_the_optimizer_that_updates(kind):
    def script():
        network = Net()
        used, _unused = (
            paddle.optimizer.SGD(n, parameters=network.parameters()) for n in (0.25, 2.0)
        )
        if kind == "LBFGS":
            x, y = next(arrays())
            update(cross_entropy(network(x), y), used)
            used = paddle.optimizer.LBFGS(0.5, max_iter=2, parameters=network.parameters())

            def closure():
                used.clear_grad()
                (loss := cross_entropy(network(x), y)).backward()
                return loss

            used.step(closure)
        else:
            train(
                network, paddle.incubate.LookAhead(used) if kind == "LookAhead" else used, arrays()
            )
        return network

    first, *later = probed(script).metrics()["lr"].tolist()
    assert first == 0.25 and set(later) == {0.5 if kind == "LBFGS" else 0.25}
