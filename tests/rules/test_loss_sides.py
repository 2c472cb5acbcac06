"""A loss's two sides fit: in shape, in kind, and in having something to count."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distribution import Categorical
from paddle.nn import functional as F

from tests.rules.small_runs import CLASS, ROWS, VALUE, WAYS, X, dense, probed, trained
from tests.support import PADDLE_2, seed

BIT = (VALUE > 0).astype("float32")
with_logits = F.binary_cross_entropy_with_logits


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def squared(p, y):
    return ((p - y) ** 2).mean()


def huber(p, y):
    error = (y - p).abs()
    return paddle.where(error < 1, error * error / 2, error - 0.5).mean()


def binary(p, y):
    p, y = F.sigmoid(p), (y > 0).astype("float32")
    return -(y * paddle.log(p + 1e-6) + (1 - y) * paddle.log(1 - p + 1e-6)).mean()


@each(
    {
        "mse_loss": F.mse_loss,
        "MSELoss": nn.MSELoss(),
        "l1_loss": F.l1_loss,
        "root": lambda p, y: paddle.subtract(y, p).square().mean().sqrt(),
        "huber": huber,
        "binary": binary,
        "weights": lambda p, y: paddle.multiply((p - y.reshape([-1, 1])) ** 2, y.abs()).mean(),
        "bootstrapped": lambda p, y: F.mse_loss(p, y + 0.1 * p.detach()),
    }
)
def test_a_broadcast_is_named_and_one_shape_ends_it(case):
    assert trained(dense(1), case, VALUE).codes == ["broadcast-target"]
    assert trained(dense(1), case, VALUE[:, None]).codes == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("check", [False, "quick"])
def test_a_broadcast_is_named_once_in_every_loop(way, check):
    assert trained(dense(1), squared, VALUE, way=way, check=check).codes == ["broadcast-target"]


def test_the_advice_on_a_broadcast_repairs_the_run():
    wrong = trained(dense(1), squared, VALUE, steps=60)
    assert "(p - y) ** 2" in wrong.findings[0].line and "[16, 16]" in wrong.findings[0].message
    assert "target.reshape([-1, 1])" in wrong.findings[0].fix
    right = trained(dense(1), lambda p, y: squared(p, y.reshape([-1, 1])), VALUE, steps=60)
    errors = [np.mean((run.outputs()[:, 0] - VALUE) ** 2) for run in (wrong, right)]
    assert errors[1] < errors[0] / 5


def above(y):
    return (y[:, None] > y).astype("float32")


def two_views(p):
    return p * paddle.to_tensor([1.0, -2.0, 3.0])


@each(
    {
        "ranking": lambda p, y: (F.softplus(p.flatten() - p) * above(y)).mean(),
        "differences": lambda p, y: F.mse_loss(p - p.flatten(), y[:, None] - y),
        "energy": lambda p, y: 2 * (p - y).abs().mean() - (p - p.flatten()).abs().mean(),
        "nearest": lambda p, y: (p - y).abs().min(1).mean(),
        "kernel": lambda p, y: -(-((p - y) ** 2)).exp().mean(),
        "transport": lambda p, y: ((p - y) ** 2 * above(y)).sum(),
        "distances": lambda p, y: (((p - y).abs() - above(y)) ** 2).mean(),
        "masked": lambda p, y: paddle.where(above(y) > 0, (p - y) ** 2, above(y)).sum(),
        "hinge": lambda p, y: F.relu(1 - p + y).mean() + (1 - p - y).clip(min=0).mean(),
        "explicit": lambda p, y: ((p.flatten()[:, None] - y) ** 2).mean(),
        "survival": lambda p, y: ((p.flatten().exp() * above(y)).sum(1) + 1).log().mean(),
        "relations": lambda p, y: (
            (two_views(p) * two_views(y[:, None])[:, None]).sum(-1) ** 2
        ).mean(),
        "only logged": lambda p, y: (squared(p, y), squared(p, y[:, None]))[1],
        "one target": lambda p, y: F.mse_loss(p, paddle.ones([1])),
        "ensemble": lambda p, y: F.mse_loss(two_views(p), y[:, None]),
    }
)
def test_a_loss_that_is_meant_for_pairs_is_left_alone(case):
    assert trained(dense(1), case, VALUE).codes == []


def column(labels):
    return labels.astype("float32")[:, None]


def no_softmax(p, y):
    return F.cross_entropy(p, y, use_softmax=False)


def divergence(p, y):
    return F.kl_div(p, F.one_hot(y, 3) * 0.7 + 0.1) * 4


@each(
    {
        "classes": (dense(1), with_logits, column(CLASS), "from 0 to 2"),
        "signs": (dense(1, nn.Sigmoid()), nn.BCELoss(), column(2 * BIT - 1), "labels 0 and 1"),
        "centred pixels": (dense(4), with_logits, X, "scale the targets"),
        "logits": (dense(3), F.nll_loss, CLASS, "logits of '2' (Linear)"),
        "softmax": (dense(3, nn.Softmax()), nn.NLLLoss(), CLASS, "log_softmax in place"),
        "divergence": (dense(3, nn.Softmax()), divergence, CLASS, "kl_div expects"),
        "no softmax": (dense(3), no_softmax, CLASS, "remove use_softmax"),
        "out of reach": (dense(1, nn.Sigmoid()), nn.MSELoss(), column(VALUE), "last sigmoid"),
    }
)
def test_a_mismatch_is_named_with_its_line(case):
    findings = [each for each in trained(*case[:3]).findings if each.code != "non-finite"]
    assert [each.code for each in findings] == ["loss-mismatch"]
    assert case[3] in findings[0].message and findings[0].line


@pytest.mark.parametrize("way", WAYS)
def test_a_mismatch_is_named_in_every_loop(way):
    assert trained(dense(1), with_logits, column(CLASS), way=way).codes == ["loss-mismatch"]


def test_the_advice_on_logits_repairs_the_run():
    wrong = trained(dense(3), F.nll_loss, CLASS, steps=40)
    right = trained(dense(3), lambda p, y: F.nll_loss(F.log_softmax(p), y), CLASS, steps=40)
    hits = [np.mean(run.outputs().argmax(1) == CLASS) for run in (wrong, right)]
    assert right.codes == [] and hits[1] > hits[0]


class Linear(nn.Linear):
    def forward(self, x):
        return F.softmax(super().forward(x))


def masked(p, y):
    return (with_logits(p, y, reduction="none") * (y < 2).astype("float32")).mean()


@each(
    {
        "noisy labels": (dense(1), with_logits, column(BIT * 1.2)),
        "masked labels": (dense(1), masked, column(CLASS)),
        "picked logit": (dense(3), lambda p, y: F.nll_loss(p, y) + p.logsumexp(1).mean(), CLASS),
        "absolute error": (dense(3, nn.Softmax()), lambda p, y: 1 + F.nll_loss(p, y), CLASS),
        "log of softmax": (dense(3, nn.Softmax()), lambda p, y: F.nll_loss(p.log(), y), CLASS),
        "divergence": (dense(3, nn.LogSoftmax()), divergence, CLASS),
        "probabilities": (dense(3, nn.Softmax()), no_softmax, CLASS),
        "own Linear": (lambda: nn.Sequential(dense(8)(), Linear(8, 3)), no_softmax, CLASS),
        "smoothed": (dense(3), nn.CrossEntropyLoss(label_smoothing=0.1), CLASS),
        "noisy targets": (dense(1, nn.Sigmoid()), nn.MSELoss(), column(BIT + X[:, 0] / 10)),
        "rescaled": (dense(1, nn.Tanh()), lambda p, y: F.mse_loss(9 * p, y), column(VALUE)),
    }
)
def test_an_unusual_loss_is_no_mismatch(case):
    assert trained(*case).codes == []


def test_one_output_for_two_classes_is_one_too_few():
    (finding,) = trained(dense(1), F.cross_entropy, CLASS * 0).findings
    assert finding.code == "softmax-axis" and "two classes need 2" in finding.fix


@pytest.mark.compat
@pytest.mark.parametrize("given", ["probabilities", "their logarithms"])
def test_probabilities_in_a_categorical_are_drawn_wrongly(given):
    seed()
    network, drawn = nn.Linear(2, 2), []
    optimizer = paddle.optimizer.Adam(0.3, parameters=network.parameters())

    def train(probe):
        with probe.attach(verbose=0):
            for _ in range(20):
                chances = F.softmax(network(paddle.ones([2])))
                policy = Categorical(chances if given == "probabilities" else chances.log())
                drawn.append((actions := policy.sample([200])).astype("float32"))
                (-(Categorical(chances).log_prob(actions) * drawn[-1]).mean()).backward()
                optimizer.step()
                optimizer.clear_grad()

    codes = [finding.code for finding in probed(train)]
    is_repaired = given != "probabilities"
    assert codes == ([] if is_repaired else ["activation-twice"])
    assert (float(drawn[-1].mean()) > 0.9) == is_repaired


def over_counted(p, y, least=0):
    losses = F.cross_entropy(p, y, reduction="none")
    return losses.sum() / (y != -100).astype("float32").sum().clip(min=least)


def test_a_batch_of_ignored_labels_is_named():
    labels = np.full_like(CLASS, -100)
    (finding,) = trained(dense(3), over_counted, labels, way="fit").findings
    assert "Every label of this batch is -100" in finding.message and "at least 1" in finding.fix
    assert trained(dense(3), lambda p, y: over_counted(p, y, 1), labels, way="fit").codes == []


@pytest.mark.skipif(PADDLE_2, reason="Paddle 2.6 raises on an empty batch")
def test_an_empty_output_is_named():
    class Picking(nn.Linear):
        def forward(self, x):
            return super().forward(x)[x[:, 0] > 0]

    x = np.concatenate([abs(X[:ROWS]), -abs(X[:ROWS])])
    result = trained(lambda: Picking(4, 1), lambda p, y: p.square().mean(), VALUE, x, steps=2)
    assert "output is empty, with the shape [0, 1]" in result.findings[0].message


def test_a_logarithm_of_zero_is_not_put_down_to_the_labels():
    (finding,) = trained(dense(3), lambda p, y: (p * 0).log().mean(), CLASS * 0, way="fit").findings
    assert "the loss itself made it" in finding.message


def test_a_clip_does_not_hide_a_doubled_softmax():
    def loss(scores, labels):
        return F.cross_entropy(F.softmax(scores).clip(1e-7, 1 - 1e-7), labels)

    assert trained(dense(3), loss, CLASS).codes == ["activation-twice"]
