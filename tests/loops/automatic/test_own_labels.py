"""The labels of a binary classifier, and of a loss that `forward` computes."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader

from tests.loops.automatic.parts import Net, cross_entropy, loader, made, numbered, probed, update
from tests.support import Rows

pytestmark = pytest.mark.compat
F = nn.functional


def batches(x, y):
    return DataLoader(Rows(x, y), batch_size=8)


def column(run, name):
    return run.metrics("eval")[name].tolist()


def by_hand(scores, y):
    chances = F.sigmoid(scores)
    return -(y * chances.log() + (1 - y) * (1 - chances).log()).mean()


BINARY_LOSSES = {
    "logits": F.binary_cross_entropy_with_logits,
    "probabilities": lambda scores, y: F.binary_cross_entropy(F.sigmoid(scores), y),
    "by hand": by_hand,
}
# How a script counts its hits, and the probability above which it predicts class 1.
HITS = {
    "compared": (lambda z, y: (F.sigmoid(z) > 0.5).astype("float32") == y, 0.5),
    "logits": (lambda z, y: paddle.equal((z >= 0).astype("int64"), y.astype("int64")), 0.5),
    "rounded": (lambda z, y: paddle.round(F.sigmoid(z)) == y, 0.5),
    "own threshold": (lambda z, y: (F.sigmoid(z) > 0.3).astype("float32") == y, 0.3),
    "compared in numpy": (lambda z, y: (F.sigmoid(z) > 0.5).numpy() == y.numpy(), 0.5),
    "confident rows": (lambda z, y: (F.sigmoid(z) > 0.9).sum(), None),
    "numpy": (lambda z, y: (F.sigmoid(z).numpy() > 0.3) == y.numpy(), None),
    "hard samples": (lambda z, y: (F.sigmoid(z) - y).abs() > 0.5, None),
}


def binary_run(loss_of, hits, *, has_loss=True, shape=(1,)):
    """The run, and the probabilities and labels of each validation batch."""

    def script():
        size = int(np.prod(shape))
        network, optimizer = made(lambda: nn.Linear(6, size))
        network.register_forward_post_hook(lambda _, x, z: z.reshape([-1, *shape]))
        x = np.random.default_rng(0).normal(size=(48, 6)).astype("float32")
        y = (x[:, :size] > 0).astype("float32").reshape(-1, *shape)
        for inputs, labels in batches(x[:32], y[:32]):
            update(loss_of(network(inputs), labels), optimizer)
        seen.clear()
        with paddle.no_grad():
            for inputs, labels in batches(x[32:], y[32:]):
                hits(scores := network(inputs), labels)
                loss_of(scores, labels) if has_loss else None
                seen.append((1 / (1 + np.exp(-scores.numpy())), labels.numpy()))
        return network

    seen = []
    return probed(script, layers=None), seen


def accuracies(seen, threshold):
    return pytest.approx([((chances > threshold) == y).mean() for chances, y in seen])


@pytest.mark.parametrize("has_loss", [True, False])
@pytest.mark.parametrize("loss", ["logits", "probabilities"])
@pytest.mark.parametrize("way", HITS)
def test_a_binary_classifier_has_the_accuracy_of_its_own_threshold(way, loss, has_loss):
    hits, threshold = HITS[way]
    run, seen = binary_run(BINARY_LOSSES[loss], hits, has_loss=has_loss)
    assert run.samples("eval")["label"].tolist() == [label for _, y in seen for label in y.ravel()]
    if threshold is None:
        assert "acc" not in run.metrics("eval")
    else:
        assert column(run, "acc") == accuracies(seen, threshold)


def test_a_handwritten_binary_loss_has_the_accuracy_that_the_script_compares():
    run, seen = binary_run(by_hand, HITS["compared"][0])
    assert column(run, "acc") == accuracies(seen, 0.5)


def test_a_binary_mask_has_an_accuracy_by_pixel():
    run, seen = binary_run(BINARY_LOSSES["logits"], HITS["compared"][0], shape=(1, 2, 3))
    assert column(run, "acc") == accuracies(seen, 0.5)


def test_a_masked_binary_loss_gives_no_accuracy_of_all_pixels():
    def masked(scores, y):
        losses = F.binary_cross_entropy_with_logits(scores, y, reduction="none")
        return (losses * paddle.to_tensor([1.0, 1.0, 0.0])).mean()

    run, _ = binary_run(masked, HITS["compared"][0], shape=(1, 2, 3))
    assert "acc" not in run.metrics("eval") and "loss" in run.metrics("eval")


def test_several_labels_for_each_sample_give_no_accuracy():
    run, _ = binary_run(BINARY_LOSSES["logits"], HITS["compared"][0], shape=(3,))
    assert "acc" not in run.metrics("eval") and "loss" in run.metrics("eval")


class Scoring(Net):
    """Like a model of PaddleNLP's, it returns its loss if it is given labels."""

    def __init__(self, pack, extra=None):
        super().__init__()
        self.pack, self.extra = pack, extra

    def forward(self, x, labels=None):
        scores = super().forward(x)
        if labels is None:
            return scores
        loss = cross_entropy(scores.reshape([-1, 4]), labels.reshape([-1]))
        return self.pack(loss if self.extra is None else loss + self.extra(scores), scores)


PACKS = {
    "pair": (lambda loss, scores: (loss, scores), lambda output: output[0]),
    "dict": (lambda loss, scores: {"logits": scores, "loss": loss}, lambda output: output["loss"]),
    "loss": (lambda loss, scores: loss, lambda output: output),
}


def scoring_run(pack, x, y, *, extra=None, gives_labels=True):
    """The run, each validation batch's loss, and the validation's scores and labels."""
    pack, loss_in = PACKS[pack]

    def script():
        network, optimizer = made(lambda: Scoring(pack, extra))
        for inputs, labels in batches(x[:32], y[:32]):
            update(loss_in(network(inputs, labels=labels)), optimizer)
        losses.clear()
        with paddle.no_grad():
            for inputs, labels in batches(x[32:], y[32:]):
                output = network(inputs, labels) if gives_labels else network(inputs)
                losses.append(loss_in(output).item() if gives_labels else None)
        networks.append(network)
        return network

    losses, networks = [], []
    run = probed(script)
    return run, losses, networks[-1](paddle.to_tensor(x[32:])), y[32:]


@pytest.mark.parametrize("pack", PACKS)
def test_a_loss_inside_forward_gives_each_samples_figures(pack):
    run, losses, scores, y = scoring_run(pack, *numbered(48).arrays)
    samples, own = run.samples("eval"), cross_entropy(scores, paddle.to_tensor(y), reduction="none")
    assert column(run, "loss") == pytest.approx(losses)
    np.testing.assert_allclose(samples["loss"], own.numpy().ravel(), rtol=1e-5)
    if pack == "loss":  # nothing shows that the loss's scores are what the network predicts
        assert "acc" not in run.metrics("eval")
        return
    assert samples["label"].tolist() == y.ravel().tolist()
    assert samples["prediction"].tolist() == scores.numpy().argmax(1).tolist()
    assert run.epochs("eval")["acc"][0] == pytest.approx(
        (samples["prediction"] == y.ravel()).mean()
    )


def test_ignored_tokens_inside_forward_do_not_count():
    x, y = numbered(48 * 3).arrays
    x, y = x.reshape(48, 3, 6), y.reshape(48, 3)
    y[::2, 2] = -100
    run, losses, scores, y = scoring_run("pair", x, y)
    own = cross_entropy(scores, paddle.to_tensor(y), reduction="none").numpy().reshape(y.shape)
    assert column(run, "loss") == pytest.approx(losses)
    np.testing.assert_allclose(run.samples("eval")["loss"], own.sum(1) / (y >= 0).sum(1), rtol=1e-5)
    hits = (scores.numpy().argmax(-1) == y)[y >= 0]
    assert run.epochs("eval")["acc"][0] == pytest.approx(hits.mean())


def test_a_further_term_inside_forward_is_in_the_loss_and_in_no_samples_own():
    run, losses, _, _ = scoring_run("pair", *numbered(48).arrays, extra=lambda z: z.std())
    assert column(run, "loss") == pytest.approx(losses)
    assert np.isnan(run.samples("eval")["loss"]).all()


def test_a_validation_that_passes_no_labels_has_them_from_its_batch():
    run, _, scores, y = scoring_run("pair", *numbered(48).arrays, gives_labels=False)
    hits = scores.numpy().argmax(1) == y.ravel()
    assert run.epochs("eval")["acc"][0] == pytest.approx(hits.mean())


def test_one_loss_of_a_whole_pass_is_absent_with_a_note():
    def script():
        network, optimizer = made()
        for x, y in loader():
            update(cross_entropy(network(x), y), optimizer)
        with paddle.no_grad():
            scores = paddle.concat([network(x) for x, _ in loader(24, seed=1, shuffle=False)])
            cross_entropy(scores, paddle.to_tensor(numbered(24, seed=1).arrays[1]))
        return network

    run = probed(script)
    assert "loss" not in run.metrics("eval") and "have no loss" in " ".join(run.notes)


class TwoLosses(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.auxiliary = kind, nn.Linear(6, 4)

    def forward(self, x, labels):
        scores = super().forward(x)
        if self.kind == "margin":
            return cross_entropy(scores - F.one_hot(labels[:, 0], 4), labels), scores
        return (
            cross_entropy(self.auxiliary(x), labels) + cross_entropy(scores, labels)
        ) / 2, scores


@pytest.mark.parametrize("kind", ["margin", "auxiliary"])
def test_other_scores_inside_forward_give_no_wrong_figure(kind):
    def script():
        network, optimizer = made(lambda: TwoLosses(kind))
        if kind == "margin":
            network.auxiliary = None
            optimizer = paddle.optimizer.AdamW(0.01, parameters=network.parameters())
        for x, y in loader():
            update(network(x, y)[0], optimizer)
        with paddle.no_grad():
            losses[:] = [network(x, y)[0].item() for x, y in loader(16, seed=1, shuffle=False)]
        return network

    losses = []
    run = probed(script)
    assert column(run, "loss") == pytest.approx(losses) and "acc" not in run.metrics("eval")
    assert run.samples("eval")["loss"].reshape(2, 8).mean(1) == pytest.approx(losses)


def test_a_binary_head_beside_the_classes_leaves_their_accuracy():
    def script():
        network, optimizer = made(lambda: nn.Linear(6, 5))
        for x, y in loader():
            update(cross_entropy(network(x)[:, :4], y), optimizer)
        hits.clear()
        with paddle.no_grad():
            for x, y in loader(16, seed=1, shuffle=False):
                scores = network(x)
                hits.append((scores[:, :4].argmax(1) == y[:, 0]).numpy().mean())
                paddle.equal(scores[:, 4] > 0, y[:, 0] > 1)
        return network

    hits = []
    assert column(probed(script, layers=None), "acc") == pytest.approx(hits)


def test_the_first_validation_through_forward_has_its_loss():
    def script():
        network, optimizer = made()
        for x, y in loader():
            update(cross_entropy(network.forward(x), y), optimizer)
        losses.clear()
        with paddle.no_grad():
            for x, y in loader(16, seed=1, shuffle=False):
                losses.append(cross_entropy(network.forward(x), y).item())
        return network

    losses = []
    assert column(probed(script), "loss") == pytest.approx(losses)
