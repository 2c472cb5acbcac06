"""Small real runs for the command line's tests."""

import json
import subprocess
import sys
import warnings

import numpy as np
import paddle
from paddle import nn

from hapi_probe import HealthWarning, Probe
from tests import support

COMMAND = [sys.executable, "-m", "hapi_probe"]


def strict_json(text):
    def refuse(token):
        raise AssertionError(f"{token} is not JSON")

    return json.loads(text, parse_constant=refuse)


def in_a_process(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=support.child_environment(**environment),
        capture_output=True,
        text=True,
        timeout=150,
    )


def loop(out, layers="*", *, steps=6, build=support.mlp, rate=0.1, meddle=None, **options):
    """Train in a plain loop, and return each layer's outputs as plain hooks saw them.

    `meddle(step, network, x, y)` may change the network, and the batch in place.
    """
    support.seed()
    network = build()
    optimizer = paddle.optimizer.SGD(rate, parameters=network.parameters())
    seen = support.hook_outputs(network, dict(network.named_children()))
    inputs, labels = support.table(8 * steps).arrays
    probe = Probe(layers, out, **{"every": 1, "health": False, "dashboard": False, **options})
    with probe.attach(network, optimizer):
        for step in range(steps):
            x, y = (array[8 * step : 8 * step + 8].copy() for array in (inputs, labels))
            if meddle:
                meddle(step, network, x, y)
            with probe.step() as current:
                loss = nn.functional.cross_entropy(
                    network(paddle.to_tensor(x)), paddle.to_tensor(y)
                )
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                current.log(loss=loss)
    # The Probe may try another batch size, to learn which axis is the batch.
    return {name: [a for a in arrays if len(a) == 8] for (name, _), arrays in seen.items()}


def tapped(out, steps, metrics=None, mode="train", **options):
    """A run in which each of `steps`, a dict of arrays by name, is the output of such layers."""
    network = nn.Layer()
    layers = {name: nn.Identity() for name in steps[0]}
    for name, layer in layers.items():
        network.add_sublayer(name, layer)
    probe = Probe(list(layers.values()), out, **{"every": 1, "strict": True, **options})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HealthWarning)
        with probe.attach(network):
            for number, arrays in enumerate(steps):
                with probe.step(mode) as step:
                    for name, array in arrays.items():
                        layers[name](paddle.to_tensor(np.asarray(array)))
                    step.log(**(metrics[number] if metrics else {}))
    return probe.run


def lenet(out, **options):
    """Two epochs of four steps on digits, with validation, and then an evaluation."""
    model = support.prepared(paddle.vision.LeNet, metrics=paddle.metric.Accuracy())
    probe = Probe(["features.1", "fc.*"], out, **{"every": 2, "strict": True, **options})
    test = support.digits(200, 240)
    common = {"batch_size": 16, "verbose": 0, "callbacks": [probe]}
    model.fit(support.digits(0, 60), test, epochs=2, **common)
    model.evaluate(test, **common)
    return model, test
