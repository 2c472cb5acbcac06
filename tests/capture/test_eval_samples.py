"""Every validation sample keeps its loss, label and prediction, or a note says why not."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from hapi_probe import Probe, UnknownNameError
from tests import support

pytestmark = pytest.mark.compat


def truth(network, data):
    x, y = data.arrays
    scores = network(paddle.to_tensor(x)).numpy().astype("float64")
    return np.log(np.exp(scores).sum(1)) - scores[range(len(y)), y[:, 0]], scores.argmax(1)


@pytest.mark.parametrize("options", [{}, {"eval_every": 3}, {"eval_every": lambda step: False}])
def test_fit_keeps_every_validation_sample(options):
    model, data, probe = support.prepared(), support.table(70, seed=1), Probe("1", **options)
    model.fit(support.table(), data, batch_size=8, epochs=2, verbose=0, callbacks=[probe])
    losses, predictions = truth(model.network, data)
    assert probe.run.samples()["index"].tolist() == [*range(70), *range(70)]
    last = probe.run.samples(last_epoch=True)
    np.testing.assert_allclose(last["loss"], losses, rtol=1e-4)
    assert last["label"].tolist() == data.arrays[1][:, 0].tolist()
    assert last["prediction"].tolist() == predictions.tolist()
    hardest = probe.run.hardest(3)
    assert hardest.index.tolist() == np.argsort(-losses)[:3].tolist()
    assert hardest.seen == hardest[:1].seen == 70 and "3 of 70 samples" in repr(hardest)
    if options.get("eval_every") == 3:  # recorded rows still find their samples among the others
        rows = probe.run.series("1", mode="eval").select(epoch=-1).samples
        assert rows.tolist() == [*range(8), *range(24, 32), *range(48, 56)]


@pytest.mark.slow
def test_a_compiled_network_keeps_them_too():
    model = support.prepared(lambda: paddle.nn.Sequential(paddle.jit.to_static(support.mlp())))
    data, probe = support.table(30), Probe([], eval_every=100)
    model.evaluate(data, 8, verbose=0, callbacks=[probe])
    losses = truth(model.network, data)[0]
    np.testing.assert_allclose(probe.run.samples()["loss"], losses, rtol=1e-4)


@pytest.mark.parametrize("how", ["as it is", "scaled", "by forward"])
def test_a_plain_loop_keeps_the_steps_that_are_not_recorded(how):
    support.seed()
    network, data, probe = support.mlp(), support.table(30), Probe(eval_every=100)
    network.eval()
    with probe.attach(network, verbose=0):
        for x, y in probe.watch(paddle.io.DataLoader(data, batch_size=8), "eval"):
            with probe.step("eval") as step:
                run = network.forward if how == "by forward" else network
                scores = run(x * 1.0 if how == "scaled" else x)
                step.samples(loss=F.cross_entropy(scores, y, reduction="none"), label=y)
    table = probe.run.samples()
    np.testing.assert_allclose(table["loss"], truth(network, data)[0], rtol=1e-4)
    known = 8 if how == "by forward" else 30  # an unseen call proves nothing about its rows
    assert table["index"].tolist() == [*range(known), *[-1] * (30 - known)]
    assert any("index -1" in note for note in probe.run.notes) == (known < 30)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda scores, y: F.cross_entropy(scores, y) ** 2, "not seen to be the mean or the sum"),
        (lambda scores, y: F.cross_entropy(scores[::2], y[::2]), "a row for each sample"),
    ],
)
def test_a_note_says_why_there_is_no_loss(loss, reason):
    probe = Probe()
    support.prepared(loss=loss).evaluate(support.table(), 8, verbose=0, callbacks=[probe])
    assert sum(reason in note for note in probe.run.notes) == len(probe.run.notes) == 1
    assert probe.run.samples()["label"].tolist() == support.table().arrays[1][:, 0].tolist()
    with pytest.raises(UnknownNameError) as raised:
        probe.run.hardest()
    assert reason in str(raised.value)


def test_a_plain_loop_is_told_of_step_samples():
    network, probe = nn.Linear(2, 1), Probe()
    with probe.attach(network, verbose=0), probe.step("eval") as step:
        step.log(loss=network(paddle.ones([4, 2])).mean())
    assert any("step.samples" in note for note in probe.run.notes)
