"""The batch axis is followed through operations, and compared with what changing a row shows."""

import contextlib

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.nn import functional as F
from paddle.vision import models

from hapi_probe import Probe
from tests.support import Rows, seed

pytestmark = pytest.mark.compat

ROWS = 4
MISFITS = ValueError, IndexError, AssertionError, RuntimeError  # of a shape that does not fit


def table(*shape):
    """Its numbers are the same in each call."""
    return paddle.to_tensor(np.random.default_rng(1).random(shape, "float32"))


OUTSIDE = table(ROWS, 5)
STEPS = {
    "tanh": paddle.tanh,
    "scaled": lambda t: 1 - t * 2,
    "plus a table": lambda t: table(*t.shape) + t,
    "broadcast": lambda t: t + table(ROWS, *t.shape),
    "only its mean": lambda t: OUTSIDE * 2 + t.mean(),
    "first summed": lambda t: t.sum(0),
    "last summed": lambda t: t.mean(axis=-1),
    "highest": lambda t: paddle.max(t, axis=-2),
    "turned": lambda t: t.T,
    "swapped": lambda t: t.transpose([1, 0, *range(2, t.ndim)]),
    "product": lambda t: t @ table(t.shape[-1], ROWS),
    "narrowed": lambda t: F.linear(t, table(t.shape[-1], 3)),
    "from the left": lambda t: paddle.matmul(y=t, x=table(ROWS, t.shape[-2])),
    "turned first": lambda t: paddle.matmul(t, table(t.shape[-2], 5), transpose_x=True),
    "turned second": lambda t: paddle.matmul(table(ROWS, t.shape[-1]), t, False, True),
    "einsum": lambda t: paddle.einsum("ab,ac->bc", t, table(t.shape[0], 3)),
    "einsum, kept": lambda t: paddle.einsum("ab,bc->ac", t, table(t.shape[1], 3)),
    "flat": lambda t: t.flatten(1),
    "merged": lambda t: t.reshape([-1, t.shape[-1]]),
    "cut in four": lambda t: t.reshape([ROWS, -1]),
    "four wide": lambda t: t.reshape([-1, ROWS]),
    "reshaped in place": lambda t: (t * 1).reshape_([2, -1, ROWS]),
    "new axis": lambda t: t[None],
    "stacked": lambda t: paddle.stack([t] * ROWS),
    "joined": lambda t: paddle.concat([t, t], -1),
    "first row": lambda t: t[0],
    "first column": lambda t: t[:, 0],
    "last place": lambda t: t[..., -1],
    "looked up": lambda t: F.embedding(paddle.arange(ROWS).flip(0) % t.shape[0], t),
    "through NumPy": lambda t: paddle.to_tensor(t.numpy()[::-1].copy()),
}


class Steps(nn.Layer):
    def __init__(self, names):
        super().__init__()
        self.names, self.after = names, nn.LayerList([nn.Identity() for _ in names])

    def forward(self, x):
        made = []
        for name, layer in zip(self.names, self.after, strict=True):
            with contextlib.suppress(*MISFITS):
                x = STEPS[name](x) if 0 < x.ndim < 5 else x
            made.append(layer(x))
        return made


def record(network, x, layers, out, rows=ROWS):
    network.eval()
    probe = Probe(layers, every=1, check=False, dashboard=False, out=out, strict=True)
    with probe.attach(network, verbose=0):
        for (batch,) in probe.watch(paddle.io.DataLoader(Rows(x), batch_size=rows), "eval"):
            with probe.step("eval"), paddle.no_grad():
                network(batch)
    return probe.run


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=4, max_size=6),
    st.lists(st.sampled_from([2, ROWS, ROWS, 6]), min_size=1, max_size=2),
)
def test_a_row_with_an_index_comes_from_that_sample_alone(tmp_path_factory, names, shape):
    x = np.random.default_rng(0).random((ROWS, *shape), "float32")
    network = Steps(names)
    run = record(network, x, "after.*", tmp_path_factory.mktemp("run"))
    other = x.copy()
    other[1] += 5
    before, after = (network(paddle.to_tensor(each)) for each in (x, other))
    for number, (one, two) in enumerate(zip(before, after, strict=True)):
        if set(run.series(f"after.{number}", mode="eval").samples) != {-1}:
            changed = (one != two).numpy().reshape(ROWS, -1).any(1)
            assert changed.tolist() in ([False, True, False, False], [False] * ROWS), number


class Text(nn.Layer):
    """The sequence and the width are as long as the batch."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, ROWS), nn.LSTM(ROWS, ROWS)
        self.encoder = nn.TransformerEncoderLayer(ROWS, 2, 8)
        self.first, self.mean = nn.Linear(ROWS, ROWS), nn.Linear(ROWS, 3)

    def forward(self, ids):
        hidden = self.encoder(self.lstm(self.embed(ids))[0])
        return self.first(F.gelu(hidden[:, 0])), self.mean(hidden.mean(1))


@pytest.mark.parametrize("rows", [1, ROWS])
def test_ordinary_networks_keep_their_indices_without_a_trial_or_gradients(tmp_path, rows):
    seed()
    ids = np.random.default_rng(0).integers(9, size=(2 * ROWS + 1, ROWS))
    run = record(Text(), ids, ["encoder", "first", "mean"], tmp_path / "text", rows)
    for name in run.names(mode="eval"):
        assert run.series(name, mode="eval").samples.tolist() == list(range(len(ids))), name


def test_a_residual_network_with_as_many_channels_as_rows_keeps_its_indices(tmp_path):
    images = np.random.default_rng(0).random((65, 3, 8, 8), "float32")
    network = models.resnet18()
    run = record(network, images, ["layer1", "fc"], tmp_path, 64)
    for name in ("layer1", "fc"):
        assert run.series(name, mode="eval").samples.tolist() == list(range(65))
