"""In a loop of the user's, `eval-scale` compares what the network is given."""

import contextlib
import warnings

import paddle
import pytest
from paddle.io import DataLoader

from hapi_probe import Probe
from tests.loops.automatic.parts import cross_entropy, evaluate, made, numbered, train, update
from tests.support import Rows


def scaled(factor, seed):
    x, y = numbered(64, seed).arrays
    return DataLoader(Rows(factor * x, y), batch_size=8)


@pytest.mark.parametrize("marks_steps", [False, True])
@pytest.mark.parametrize(
    ("stored", "divided", "codes"),
    [
        ((255, 1), (255, 1), []),
        ((255, 255), (255, 255), []),
        ((255, 255), (255, 1), ["eval-scale"]),
        ((1, 255), (1, 1), ["eval-scale"]),
    ],
)
def test_scaling_in_the_loop_counts(stored, divided, codes, marks_steps):
    (network, optimizer), probe = made(), Probe(out="run", dashboard=False, health=False)
    watch = probe.watch if marks_steps else lambda batches, mode: batches
    step = probe.step if marks_steps else contextlib.nullcontext
    with warnings.catch_warnings(), probe.attach(*(network, optimizer) if marks_steps else ()):
        warnings.simplefilter("ignore")
        for x, y in watch(scaled(stored[0], 0), mode="train"):
            with step("train"):
                update(cross_entropy(network(x / divided[0]), y), optimizer)
        with paddle.no_grad():
            for x, _ in watch(scaled(stored[1], 1), mode="eval"):
                with step("eval"):
                    network(x / divided[1])
            with step("eval"):
                network(1000 * paddle.ones([8, 6]))  # made-up inputs are not judged
    assert [finding.code for finding in probe.run.findings] == codes
    assert all("network's input 0" in finding.message for finding in probe.run.findings)


def test_each_network_is_judged_by_its_own_training():
    probe = Probe(out="run", dashboard=False, health=False)
    with probe.attach():
        for factor in 100, 1:
            network, optimizer = made()
            evaluate(network, scaled(factor, 1))
            train(network, optimizer, scaled(factor, 0))
    assert probe.run.findings == []
