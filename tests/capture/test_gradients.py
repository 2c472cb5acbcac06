"""Inputs, gradients and weights, against what plain Paddle computes."""

import functools

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from hapi_probe import Probe
from tests.support import mlp, prepared, seed, table, weights

pytestmark = [pytest.mark.fast, pytest.mark.compat]

KINDS = ("outputs", "inputs", "gradients", "weights", "weight_gradients")
X, Y = (paddle.to_tensor(array) for array in table(8).arrays)
cross_entropy = nn.functional.cross_entropy


def one_step(network, work, *optimizers, layers="*"):
    probe = Probe(layers, capture=KINDS, strict=True)
    with probe.attach(network, *optimizers, verbose=0), probe.step():
        work()
    return lambda name, kind: probe.run.series(name, kind).at(0)


def by_hand(network, x=X, y=Y):
    """Each layer's output, its gradient, and the parameters' gradients, by `paddle.grad`."""
    outputs = [x]
    for layer in network:
        outputs.append(layer(outputs[-1]))
    names, parameters = zip(*network.named_parameters(), strict=True)
    found = paddle.grad(cross_entropy(outputs[-1], y), [*outputs[1:], *parameters])
    found = [gradient.numpy() for gradient in found]
    return outputs, found[: len(network)], dict(zip(names, found[len(network) :], strict=True))


def test_all_kinds_under_fit_with_accumulation_and_clipping():
    clip = nn.ClipGradByGlobalNorm(0.001)
    model = prepared(optimizer=functools.partial(paddle.optimizer.SGD, 100.0, grad_clip=clip))
    x, y = (paddle.to_tensor(array).split(3) for array in table(24).arrays)
    start = model.network[0].weight.numpy()
    first, second = by_hand(model.network, x[0], y[0]), by_hand(model.network, x[1], y[1])
    probe = Probe("*", every=1, capture=KINDS, strict=True)
    model.fit(
        table(24),
        batch_size=8,
        shuffle=False,
        verbose=0,
        accumulate_grad_batches=2,
        callbacks=[probe],
    )

    run = probe.run
    assert run.names("gradients") == run.names("inputs") == ["0", "1", "2"]
    assert run.names("weights") == ["0.weight", "0.bias", "2.weight", "2.bias"]
    for step, (outputs, gradients, _) in enumerate([first, second]):
        for n in range(3):
            np.testing.assert_array_equal(run.series(str(n), "inputs").at(step), outputs[n].numpy())
            np.testing.assert_array_equal(run.series(str(n), "gradients").at(step), gradients[n])
        np.testing.assert_array_equal(run.series("0.weight", "weights").at(step), start)
    assert not np.array_equal(run.series("0.weight", "weights").at(2), start)
    for name in first[2]:
        series = run.series(name, "weight_gradients")
        np.testing.assert_array_equal(series.at(0), first[2][name])
        np.testing.assert_array_equal(series.at(1), first[2][name] + second[2][name])
    assert run.series("1", "gradients").samples.tolist() == list(range(24))


def test_gradients_are_unscaled_under_amp():
    seed()
    network = mlp()
    optimizer = paddle.optimizer.SGD(0.1, parameters=network.parameters())
    scaler = paddle.amp.GradScaler()
    assert not scaler._enable  # on the CPU it turns itself off, so turn on its scaling by hand
    scaler._enable, scaler._scale = True, paddle.to_tensor([1024.0])
    _, gradients, of_weights = by_hand(network)

    def work():
        scaler.scale(cross_entropy(network(X), Y)).backward()
        np.testing.assert_array_equal(network[0].bias.grad.numpy(), of_weights["0.bias"] * 1024)
        scaler._scale.scale_(2.0)

    stored = one_step(network, work, optimizer)
    np.testing.assert_array_equal(stored("1", "gradients"), gradients[1])
    np.testing.assert_array_equal(stored("0.bias", "weight_gradients"), of_weights["0.bias"])


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_shared_layer_with_and_without_recompute(reentrant):
    class Shared(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.again = nn.Linear(6, 4), nn.Linear(4, 4)

        def forward(self, x):
            x = self.first(x)
            for _ in range(2):
                x = self.twice(x) if reentrant is None else recompute(self.twice, x, **options)
            return x

        def twice(self, x):
            return self.again(self.again(x))

    seed()
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    network = Shared()
    outputs, gradients, of_weights = by_hand(nn.Sequential(network.first, *[network.again] * 4))
    probe = Probe("again", capture=KINDS, strict=True)
    with probe.attach(network, verbose=0), probe.step():
        cross_entropy(network(X), Y).backward()
    names = ["again", "again#2", "again#3", "again#4"]
    assert probe.run.names() == probe.run.names("gradients") == names
    for call, name in enumerate(names, 1):
        np.testing.assert_array_equal(probe.run.series(name).at(0), outputs[call + 1].numpy())
        np.testing.assert_array_equal(probe.run.series(name, "gradients").at(0), gradients[call])
    stored = probe.run.series("again.weight", "weight_gradients").at(0)
    np.testing.assert_allclose(stored, of_weights["1.weight"], rtol=1e-5, atol=1e-7)


def test_frozen_layers_have_no_gradients_and_the_run_says_so():
    network = mlp()
    network[0].weight.stop_gradient = network[0].bias.stop_gradient = True
    probe = Probe("*", capture=KINDS, strict=True)
    with probe.attach(network, verbose=0), probe.step():
        cross_entropy(network(X), Y).backward()
    assert probe.run.names("gradients") == ["2"]
    assert probe.run.names("weight_gradients") == ["2.weight", "2.bias"]
    with pytest.raises(KeyError, match="No gradient reached"):
        probe.run.series("0.weight", "weight_gradients")


def test_a_sparse_embeddings_gradient_is_stored_dense():
    network = nn.Sequential(nn.Embedding(5, 2, sparse=True))
    stored = one_step(network, lambda: network(paddle.to_tensor([[3, 1, 3]])).sum().backward())
    assert stored("0.weight", "weight_gradients")[:, 0].tolist() == [0, 1, 0, 2, 0]


def test_in_place_layers_keyword_inputs_and_gradient_penalties():
    class InPlace(nn.Layer):
        def forward(self, x, *, by):
            return x.add_(by)

    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear, self.shift = nn.Linear(6, 4), InPlace()

        def forward(self, x):
            return self.shift(self.linear(x), by=paddle.ones([8, 4]))

    network = Network()
    linear = network.linear(X).numpy()

    def work():
        output = network(X)
        paddle.grad(output.sum(), network.linear.weight, retain_graph=True)
        (3 * output).sum().backward()

    stored = one_step(network, work)
    np.testing.assert_array_equal(stored("shift:0", "inputs"), linear)
    np.testing.assert_array_equal(stored("shift:by", "inputs"), np.ones((8, 4)))
    np.testing.assert_array_equal(stored("linear", "gradients"), np.full((8, 4), 3))


def test_a_gan_with_two_optimizers():
    def train(probe):
        seed()
        gan = nn.LayerDict({"maker": nn.Linear(3, 6), "judge": nn.Linear(6, 1)})
        maker, judge = gan["maker"], gan["judge"]
        rates = {maker: 0.1, judge: 0.2}
        optimizers = [paddle.optimizer.SGD(r, parameters=x.parameters()) for x, r in rates.items()]
        applied = []

        def work():
            fake = maker(paddle.randn([8, 3]))
            judge_loss = judge(fake.detach()).mean() - judge(X).mean()
            judge_loss.backward()
            applied.append(judge.weight.grad.numpy())
            optimizers[1].step()
            optimizers[1].clear_grad()
            (-judge(fake).mean()).backward()
            applied.append(maker.weight.grad.numpy())
            optimizers[0].step()
            gan.clear_gradients()
            return judge_loss

        if probe is None:
            work()
        else:
            with probe.attach(gan, *optimizers, verbose=0), probe.step() as step:
                step.log(d_loss=work())
        return weights(gan), applied

    probe = Probe(capture=KINDS, tensors=True, strict=True)
    assert train(probe)[0] == train(None)[0]
    run = probe.run
    assert run.names() == ["maker", "judge", "judge#2", "judge#3"]
    for name, applied in zip(["judge.weight", "maker.weight"], train(None)[1], strict=True):
        np.testing.assert_array_equal(run.series(name, "weight_gradients").at(0), applied)
    assert (run.metrics()["lr"][0], run.metrics()["lr_1"][0]) == (0.1, 0.2)
