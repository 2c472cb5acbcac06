"""The part `:attention`, against the formula in NumPy and against `need_weights=True`."""

import copy
import functools
import pickle

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from hapi_probe import Probe, RecordingWarning, layer_gradients, layer_outputs
from tests.platforms import FORKS
from tests.support import Rows, prepared, seed, weights

pytestmark = [pytest.mark.fast, pytest.mark.compat]

X = np.random.default_rng(0).normal(size=(3, 5, 8)).astype("float32")
MEMORY = np.random.default_rng(1).normal(size=(3, 7, 8)).astype("float32")
SOFTMAX = nn.functional.softmax


def by_formula(layer, query, key, allowed=True):
    def heads(linear, x):
        projected = x.astype("float64") @ linear.weight.numpy() + linear.bias.numpy()
        return projected.reshape(*x.shape[:2], layer.num_heads, -1)

    scores = np.einsum("bqhd,bkhd->bhqk", heads(layer.q_proj, query), heads(layer.k_proj, key))
    powers = np.exp(scores / layer.head_dim**0.5) * allowed
    return powers / powers.sum(-1, keepdims=True)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 4, 16, dropout=0.5), 2)
        self.head = nn.Linear(8, 2)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), (ids > 0)[:, None, None]).mean(1))


def sentences():
    ids = np.random.default_rng(0).integers(1, 20, (12, 6))
    ids[::2, 4:] = 0
    return Rows(ids, ids[:, :1] % 2)


@pytest.mark.parametrize("mask", ["bool", "int64", "float32"])
def test_a_decoders_own_and_cross_attention_after_the_mask(mask):
    layer = nn.TransformerDecoderLayer(8, 2, 16)
    causal = np.tril(np.ones((5, 5), bool))
    given = np.where(causal, 0, -np.inf) if mask == "float32" else causal
    found = layer_outputs(layer, X, MEMORY, given.astype(mask), layers=["*:attention", "norm1"])
    assert list(found) == ["self_attn:attention", "norm1", "cross_attn:attention"]
    truth = by_formula(layer.self_attn, X, X, causal)
    assert_allclose(found["self_attn:attention"], truth, atol=1e-6)
    truth = by_formula(layer.cross_attn, found["norm1"], MEMORY)
    assert_allclose(found["cross_attn:attention"], truth, atol=1e-6)


@pytest.mark.parametrize("check", ["quick", False])
def test_training_is_unchanged_and_the_weights_are_those_before_dropout(check):
    def train(*callbacks):
        model = prepared(Classifier)
        start = copy.deepcopy(model.network)
        model.fit(
            sentences(),
            batch_size=4 if check and FORKS else 3,
            verbose=0,
            callbacks=list(callbacks),
        )
        return start, weights(model.network)

    kinds = ["outputs", "gradients"]
    probe = Probe("**.self_attn:attention", every=1, capture=kinds, check=check, strict=True)
    start, trained = train(probe)
    assert trained == train()[1] and nn.functional.softmax is SOFTMAX
    names = [f"encoder.layers.{n}.self_attn:attention" for n in (0, 1)]
    assert probe.run.names() == probe.run.names("gradients") == names
    series = probe.run.series(names[0])
    assert sorted(series.samples) == list(range(12))  # with as many heads as rows, too
    ids = sentences().arrays[0][series.select(steps=0).samples]
    x, allowed = start.embed.weight.numpy()[ids], (ids > 0)[:, None, None]
    truth = by_formula(start.encoder.layers[0].self_attn, x, x, allowed)
    assert_allclose(series.at(0), truth, atol=1e-6)
    assert_allclose(probe.run.series(names[1]).values[:].sum(-1), 1, atol=1e-6)


@pytest.mark.parametrize("layers", [None, "**", "self_attn", nn.MultiHeadAttention, "self_attn:*"])
def test_it_is_recorded_only_when_named(layers):
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    cache = layer.gen_cache(paddle.to_tensor(X))
    found = layer_outputs(layer, X, cache=cache, layers=layers)
    assert found and not [name for name in found if "attention" in name]


def test_each_call_of_a_decoding_loop_with_a_cache():
    class Decoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.attn = nn.MultiHeadAttention(8, 2)

        def forward(self, x):
            cache = self.attn.gen_cache(x)
            for position in range(3):
                _, cache = self.attn(x[:, position : position + 1], cache=cache)

    network = Decoder()
    found = layer_outputs(network, X, layers="attn:attention")
    assert list(found) == ["attn:attention", "attn#2:attention", "attn#3:attention"]
    for n, values in enumerate(found.values(), 1):
        assert_allclose(values, by_formula(network.attn, X[:, n - 1 : n], X[:, :n]), atol=1e-6)
    assert list(layer_outputs(network, X, layers="attn#2:attention")) == ["attn#2:attention"]


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_its_gradient_with_and_without_recompute(reentrant):
    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.attn = nn.Linear(8, 8), nn.MultiHeadAttention(8, 2)

        def forward(self, x):
            options = {"use_reentrant": reentrant, "preserve_rng_state": False}
            call = functools.partial(recompute, self.attn, **options)
            return (self.attn if reentrant is None else call)(self.first(x)).sin().sum()

    network, x = Network(), paddle.to_tensor(X)
    twin = copy.deepcopy(network.attn)
    twin.need_weights = True
    output, attention = twin(network.first(x))
    truth = paddle.grad(output.sin().sum(), attention)[0].numpy()
    assert_array_equal(layer_gradients(network, x, layers="*:attention")["attn:attention"], truth)
    probe = Probe("attn:attention", capture=["outputs", "gradients"], strict=True)
    with probe.attach(network, verbose=0), probe.step():
        network(x).backward()
    assert_array_equal(probe.run.series("attn:attention").at(0), attention.numpy())
    assert_array_equal(probe.run.series("attn:attention", "gradients").at(0), truth)


def test_subclasses_and_other_softmaxes():
    class Wrapped(nn.MultiHeadAttention):
        def forward(self, x):
            return nn.functional.softmax(super().forward(x))

    class Own(nn.MultiHeadAttention):
        def forward(self, x):
            return nn.functional.softmax(x)

    class Returning(nn.MultiHeadAttention):
        def forward(self, x):
            return {"out": super().forward(x), "attention": x}

    layer = Wrapped(8, 2)
    layer.v_proj = nn.Sequential(layer.v_proj, nn.Softmax())
    found = layer_outputs(layer, X, layers="network:attention")
    assert_allclose(found["network:attention"], by_formula(layer, X, X), atol=1e-6)
    found = layer_outputs(Returning(8, 2), X, layers="network:attention")
    assert_array_equal(found["network:attention"], X)
    with pytest.warns(RecordingWarning, match="mark the weights with tap"):
        assert layer_outputs(Own(8, 2), X, layers="network:attention") == {}
    with pytest.warns(RecordingWarning, match=r"from: encoder.layers.1.self_attn:attention\.$"):
        layer_outputs(Classifier(), sentences().arrays[0], layers="encoder.layers.1:attention")


def test_a_failing_call_leaves_nothing_behind():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    before = set(vars(layer.self_attn))
    with pytest.raises(ValueError):
        layer_outputs(layer, X, np.zeros((4, 4), "float32"), layers="self_attn:attention")
    assert nn.functional.softmax is SOFTMAX and set(vars(layer.self_attn)) == before
    assert not pickle.loads(pickle.dumps(layer.self_attn._forward_pre_hooks))


def test_even_weights_over_a_long_sequence_are_no_collapse():
    seed()
    layer = nn.Sequential(nn.MultiHeadAttention(8, 2))
    probe = Probe("0:attention", every=1, strict=True)
    with probe.attach(layer, verbose=0), probe.step():
        layer(paddle.randn([2, 200, 8]) * 0.01)
    assert 0 < probe.run.series("0:attention").summary["std"][0] < 1e-5
    assert probe.run.findings == []
