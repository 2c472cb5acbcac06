"""A model of plain tensors has its steps and its validation, however it is updated."""

import gc
import weakref

import paddle
import pytest

from hapi_probe import Probe
from tests.loops.automatic.parts import arrays, cross_entropy, epochs, loader, made, train
from tests.support import seed

pytestmark = pytest.mark.compat


def leaf(tensor):
    tensor.stop_gradient = False
    return tensor


class Model:
    def __init__(self):
        self.weights = [leaf(paddle.randn(shape) / 4) for shape in ([6, 8], [8, 4], [4])]

    def __call__(self, x):
        first, second, bias = self.weights
        return paddle.matmul(paddle.tanh(x @ first), second) + bias

    def update_in_place(self):
        with paddle.no_grad():
            for weight in self.weights:
                weight.set_value(weight - 0.1 * weight.grad)
                weight.clear_gradient()

    def update_by_grad(self, loss):
        for weight, gradient in zip(self.weights, paddle.grad(loss, self.weights), strict=True):
            weight.set_value(weight - 0.1 * gradient)

    def replace(self):
        self.weights = [leaf((each - 0.1 * each.grad).detach()) for each in self.weights]


def script(way, batches):
    seed()
    model, printed = Model(), {"train": [], "loss": [], "acc": []}
    if "optimizer" in way:
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.weights)
    for _epoch in range(2):
        for x, y in batches():
            printed["train"].append((loss := cross_entropy(model(x), y)).item())
            if way == "paddle.grad":
                model.update_by_grad(loss)
                continue
            loss.backward()
            if way == "optimizer":
                optimizer.step()
                optimizer.clear_grad()
            else:
                model.replace() if way == "replaced" else model.update_in_place()
        with paddle.no_grad():
            for x, y in batches(16, seed=1):
                printed["loss"].append(cross_entropy(scores := model(x), y).item())
                printed["acc"].append((scores.argmax(1) == y[:, 0]).astype("float32").mean().item())
    return printed


@pytest.mark.parametrize("batches", [loader, arrays])
@pytest.mark.parametrize(
    "way", ["optimizer", "in place", "unused optimizer", "replaced", "paddle.grad"]
)
def test_the_steps_and_figures_are_the_scripts(way, batches):
    alone, probe = script(way, batches), Probe(out="run", dashboard=False, check=False, strict=True)
    with probe.attach():
        assert script(way, batches) == alone
    run = probe.run
    assert run.metrics()["loss"].tolist() == pytest.approx(alone["train"])
    assert epochs(run) == [0] * 4 + [1] * 4 and run.findings == []
    assert ("No validation was seen" in "".join(run.notes)) == (way == "replaced")
    if way == "replaced":  # nothing shows that a product with a new tensor is the model
        assert epochs(run, "eval") == []
        return
    assert epochs(run, "eval") == [0, 0, 1, 1]
    for name in ("loss", "acc"):
        assert run.metrics("eval")[name].tolist() == pytest.approx(alone[name])


@pytest.mark.parametrize("validates", [False, True])
def test_a_note_tells_of_a_validation_that_leaves_gradients_on(validates):
    def train_and_validate(model):
        for x, y in arrays():
            cross_entropy(model(x), y).backward()
            model.update_in_place()
        for x, y in arrays(16, seed=1) if validates else ():
            cross_entropy(model(x), y).item()

    probe = Probe(out="run", dashboard=False, check=False)
    with probe.attach():
        train_and_validate(Model())
    assert ("No validation was seen" in "".join(probe.run.notes)) == validates


def train_by_hand(batches):
    model = Model()
    for x, y in batches:
        cross_entropy(model(x), y).backward()
        model.update_in_place()
        with paddle.no_grad():
            model(x).argmax(1)
    return model


@pytest.mark.parametrize("batches", [loader, arrays])
def test_a_second_look_at_the_training_batch_is_no_evaluation(batches):
    probe = Probe(out="run", dashboard=False, check=False)
    with probe.attach():
        train_by_hand(batches())
    assert len(epochs(probe.run)) == 4 and epochs(probe.run, "eval") == []


def show_gradients():
    for _ in range(3):
        weight = leaf(paddle.ones([2]))
        weight.square().sum().backward()


def test_gradients_that_are_shown_before_training_are_no_steps():
    probe = Probe(out="run", dashboard=False, check=False)
    with probe.attach():
        show_gradients()
        losses = train(*made(), arrays())
    assert probe.run.metrics()["loss"].tolist() == pytest.approx(losses)
    assert epochs(probe.run, "eval") == []


def test_the_weights_are_not_held():
    probe = Probe(out="run", dashboard=False, check=False)
    with probe.attach():
        references = list(map(weakref.ref, train_by_hand(arrays()).weights))
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
    assert len(epochs(probe.run)) == 4
