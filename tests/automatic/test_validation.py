"""An unedited loop's validation figures are those that the script computed, or absent."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from tests.automatic.parts import loader, made, numbered, probed, update

pytestmark = pytest.mark.compat

WEIGHTS = np.float32([1, 2, 3, 4])


def focal(scores, labels):
    own = F.cross_entropy(scores, labels, reduction="none")
    return ((1 - (-own).exp()) ** 2 * own).mean()


def masked(scores, labels):
    mask = (labels != 0).astype("float32")
    return (F.cross_entropy(scores, labels, reduction="none") * mask).sum() / mask.sum()


def one_hot(labels):
    return F.one_hot(labels.flatten(), 4)


LOSSES = {
    "function": F.cross_entropy,
    "layer": nn.CrossEntropyLoss(),
    "summed": nn.CrossEntropyLoss(reduction="sum"),
    "weighted": lambda z, y: F.cross_entropy(z, y, paddle.to_tensor(WEIGHTS)),
    "ignoring": nn.CrossEntropyLoss(ignore_index=1),
    "likelihood": lambda z, y: F.nll_loss(F.log_softmax(z), y.flatten()),
    "squared": lambda z, y: F.mse_loss(z, one_hot(y)),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, one_hot(y)),
    "focal": focal,
    "masked": masked,
    "negated": lambda z, y: -(F.log_softmax(z) * one_hot(y)).sum(1).mean(),
    "two terms": lambda z, y: F.cross_entropy(z, y) + F.mse_loss(z, one_hot(y)),
    "averaged again": lambda z, y: paddle.mean(F.cross_entropy(z, y)),
}


def validated(in_training, in_validation=None, **options):
    """Return the run, and the script's own loss, accuracy and scores of each validation batch."""
    seen = []

    def script():
        seen.clear()
        network, optimizer = made()
        for _ in range(2):
            network.train()
            for x, y in loader():
                update(in_training(network(x), y), optimizer)
            network.eval()
            with paddle.no_grad():
                for x, y in loader(20, seed=1, shuffle=False):
                    loss = (in_validation or in_training)(scores := network(x), y)
                    hits = (scores.argmax(1, keepdim=True) == y).astype("float32").mean()
                    seen.append((float(loss), float(hits), scores.numpy()))
        return network

    return probed(script, **options), seen


@pytest.mark.parametrize("name", LOSSES)
def test_the_validation_loss_is_the_scripts_own(name):
    run, seen = validated(LOSSES[name], every=50)
    np.testing.assert_allclose(run.metrics("eval")["loss"], [each[0] for each in seen], 1e-5)
    assert run.notes == []


@pytest.mark.fast
@pytest.mark.parametrize("eval_every", [1, 2])
def test_each_validation_sample_has_its_loss_label_and_prediction(eval_every):
    run, seen = validated(F.cross_entropy, eval_every=eval_every)
    scores, labels = np.concatenate([each[2] for each in seen[3:]]), numbered(20, 1).arrays[1][:, 0]
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(20), labels]
    hardest = run.hardest(20)
    assert hardest["index"].tolist() == np.argsort(-losses).tolist()
    np.testing.assert_allclose(hardest["loss"], losses[hardest["index"]], 1e-5)
    assert hardest["label"].tolist() == labels[hardest["index"]].tolist()
    assert hardest["prediction"].tolist() == scores.argmax(1)[hardest["index"]].tolist()
    np.testing.assert_allclose(run.metrics("eval")["acc"], [each[1] for each in seen])
    assert run.epochs("eval")["acc"][-1] == pytest.approx(np.mean(scores.argmax(1) == labels))
    assert "acc" not in run.metrics()


@pytest.mark.parametrize(
    ("in_training", "in_validation"),
    [
        (focal, F.cross_entropy),
        (lambda z, y: F.cross_entropy(z, y) + 0.1 * z.square().mean(), F.cross_entropy),
        (F.cross_entropy, lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(-z, y)),
        (
            lambda z, y: (z - one_hot(y)).square().mean(),
            lambda z, y: (z - one_hot(y)).abs().mean(0).max(),
        ),
    ],
)
def test_another_loss_than_trainings_is_absent_with_a_note(in_training, in_validation):
    run, _ = validated(in_training, in_validation)
    assert "loss" not in run.metrics("eval") and "were not seen to compute" in run.notes[0]


def test_rows_that_the_script_has_moved_keep_the_loss_and_lose_the_samples():
    run, seen = validated(lambda z, y: F.cross_entropy(z.flip(0), y.flip(0)))
    np.testing.assert_allclose(run.metrics("eval")["loss"], [each[0] for each in seen], 1e-5)
    assert np.isnan(run.samples("eval")["loss"]).all() and "acc" not in run.metrics("eval")


def test_no_tensor_of_a_validation_step_is_held_after_it():
    held = []

    def loss(scores, labels):
        gc.collect()
        # The script itself holds the last scores of a validation.
        assert sum(tensor() is not None for tensor in held[:-1]) <= 1
        held.append(weakref.ref(scores))
        return F.cross_entropy(scores, labels)

    assert "loss" in validated(loss)[0].metrics("eval")
