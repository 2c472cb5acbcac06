"""What layers return, in all its forms."""

import warnings

import numpy as np
import paddle
import pytest
from paddle import nn

from hapi_probe import Probe, RecordingWarning, ShapeError, layer_outputs, tap
from tests.support import Rows, prepared, seed, table

pytestmark = pytest.mark.compat


class Apply(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Side(nn.Layer):
    """Runs `side` for the Probe to see, and goes on with its own input."""

    def __init__(self, function):
        super().__init__()
        self.side, self.out = Apply(function), nn.Linear(6, 4)

    def forward(self, x):
        self.side(x)
        return self.out(x)


def record(build, layers, data=None, batch_size=16, **options):
    probe = Probe(layers, every=1, strict=True, **options)
    prepared(build).fit(
        data or table(40), batch_size=batch_size, shuffle=False, verbose=0, callbacks=[probe]
    )
    return probe.run


X = table(40).arrays[0]
BATCHES = np.split(X, [16, 32])


def test_nested_outputs_are_named_by_their_parts():
    run = record(lambda: Side(lambda x: (x + 1, [None, x + 2], {"logits": x + 3, "n": 7})), "side")
    assert run.names() == ["side:0", "side:1:1", "side:2:logits"]
    for offset, name in enumerate(run.names(), 1):
        np.testing.assert_array_equal(run.series(name).values[:], X + offset)
    assert record(lambda: Side(lambda x: (x, (x, x))), "side:1").names() == ["side:1:0", "side:1:1"]


def test_a_layers_calls_are_numbered_and_later_in_place_operations_do_no_harm():
    class Twice(Side):
        def forward(self, x):
            first = self.side(x)
            first.scale_(100.0)
            return self.out(self.side(first))

    run = record(lambda: Twice(lambda x: x + 1), "side")
    assert run.names() == ["side", "side#2"]
    np.testing.assert_array_equal(run.series("side").values[:], X + 1)
    np.testing.assert_array_equal(run.series("side#2").values[:], (X + 1) * 100 + 1)
    assert record(lambda: Twice(lambda x: x + 1), "side#2").names() == ["side#2"]


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float16", "float64", "complex64"])
def test_dtypes_are_kept(dtype):
    series = record(lambda: Side(lambda x: x.abs().floor().astype(dtype)), "side").series("side")
    expected = np.floor(np.abs(X)).astype(dtype)
    np.testing.assert_array_equal(series.values[:], expected, strict=True)
    assert series.summary["mean"][0] == pytest.approx(np.abs(expected[:16]).astype(float).mean())


def test_bfloat16_is_widened_exactly():
    series = record(lambda: Side(lambda x: x.astype("bfloat16")), "side").series("side")
    expected = paddle.to_tensor(X).astype("bfloat16").astype("float32").numpy()
    np.testing.assert_array_equal(series.values[:], expected, strict=True)
    assert series.dtype == "bfloat16"


def test_scalars_views_and_empty_tensors():
    def outputs(x):
        return x[0, 0], x.transpose([1, 0]), x[:, 1::2], paddle.zeros([x.shape[0], 0])

    run = record(lambda: Side(outputs), "side")
    assert run.series("side:0").at(1).shape == ()
    assert run.series("side:0").values[:].tolist() == X[::16, 0].tolist()
    np.testing.assert_array_equal(run.series("side:2").values[:], X[:, 1::2])
    assert run.series("side:3").at(2).shape == (8, 0)
    transposed = run.series("side:1")
    for step, batch in enumerate(BATCHES):
        np.testing.assert_array_equal(transposed.at(step), batch.T)
    with pytest.raises(ShapeError, match=r"\[6, 16\].*\[6, 8\].*at\(step\)"):
        transposed.values  # noqa: B018
    assert transposed.select(steps=[0, 1]).values.shape == (12, 16)
    assert set(transposed.samples) == {-1}


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 5), nn.LSTM(5, 7, num_layers=4)
        self.out = nn.Linear(7, 4)

    def forward(self, tokens):
        return self.out(self.lstm(self.embed(tokens))[0][:, -1])


SENTENCES = Rows(np.arange(24).reshape(8, 3) % 9, np.arange(8) % 4)


@pytest.mark.fast
def test_a_bare_probe_summarises_the_innermost_layers_that_run():
    run = record(Recurrent, None, SENTENCES, 4)
    assert run.names() == ["embed", "lstm:0", "lstm:1:0", "lstm:1:1", "out"]
    assert run.series("lstm:0").summary["count"].tolist() == [4 * 3 * 7] * 2
    assert not len(run.series("out").tensor_steps)


@pytest.mark.parametrize("check", ["quick", False])
def test_a_first_axis_as_long_as_the_batch_is_not_taken_for_it(check):
    run = record(Recurrent, "lstm", SENTENCES, 4, check=check, max_rows=2)
    assert run.series("lstm:0").samples.tolist() == [0, 1, 4, 5]
    assert run.series("lstm:1:0").at(0).shape == (4, 4, 7)
    assert set(run.series("lstm:1:0").samples) == {-1}
    last = record(Recurrent, "lstm:1:0", SENTENCES, 4, check=check, reduce=lambda state: state[-1])
    assert last.series("lstm:1:0").samples.tolist() == list(range(8))


WEIGHT = paddle.create_parameter([24, 8], "float32")
OUTSIDE = paddle.to_tensor(np.arange(24, dtype="float32").reshape(8, 3))
TABLES = {
    "kept outside": lambda: OUTSIDE * 2,
    "constant": lambda: paddle.ones([8, 3]),
    "positions": lambda: paddle.sin(paddle.arange(8, dtype="float32")[:, None] * 2),
    "noise": lambda: paddle.randn([8, 3]) + 1,
    "array": lambda: paddle.to_tensor(np.eye(8, 3)) * 2,
    "cut from a weight": lambda: WEIGHT[:8, :3] * 2,
    "turned weight": lambda: paddle.transpose(WEIGHT, [1, 0]).exp(),
    "reshaped": lambda: paddle.linspace(0, 1, 24).reshape([8, 3]) + 1,
}


@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_with_as_many_rows_as_the_batch_has_no_samples(name, check):
    class Network(Side):
        def forward(self, x):
            hidden = paddle.tanh(self.first(x))
            self.side(x)
            return self.out(hidden * 2)

    def build():
        network = Network(lambda x: TABLES[name]())
        network.first = nn.Linear(6, 6)
        return network

    run = record(build, "*", table(8), batch_size=8, check=check)
    assert set(run.series("side").samples) == {-1} and "'side' got no sample" in str(run.notes)
    assert run.series("out").samples.tolist() == list(range(8))


@pytest.mark.parametrize("check", ["quick", False])
def test_a_table_that_is_passed_beside_the_batch_has_no_samples(check):
    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            self.own, self.shared = nn.Linear(6, 2), nn.Linear(3, 2)

        def forward(self, classes, x):
            return self.own(x) @ self.shared(classes * 2).T

    network, probe = Network(), Probe("*", every=1, check=check, dashboard=False)
    with probe.attach(network, verbose=0):
        for x, _ in probe.watch(paddle.io.DataLoader(table(16), batch_size=8)):
            with probe.step():
                network(OUTSIDE, x / 2)
    assert set(probe.run.series("shared").samples) == {-1}
    assert probe.run.series("own").samples.tolist() == list(range(16))


@pytest.mark.fast
def test_reduce_and_max_rows_shrink_tensors_but_not_summaries():
    reduce = {"si*": lambda tensor: tensor.scale_(2.0)[:, :2].astype("float64")}
    run = record(lambda: Side(lambda x: x), "*", reduce=reduce, max_rows=3)
    series = run.series("side")
    np.testing.assert_array_equal(series.at(1), (X[16:19, :2] * 2).astype("float64"), strict=True)
    assert series.samples.tolist() == [0, 1, 2, 16, 17, 18, 32, 33, 34]
    assert series.summary["max"].tolist() == [batch.max() for batch in BATCHES]
    untouched = record(lambda: Side(lambda x: x), "out")
    np.testing.assert_array_equal(run.series("out").at(2), untouched.series("out").at(2)[:3])


def test_a_chosen_layer_that_never_ran_is_reported():
    with pytest.warns(RecordingWarning, match="never ran.*'lstm.0.cell'"):
        run = record(Recurrent, ["lstm.0.cell", "out"], SENTENCES, 4)
    assert run.names() == ["out"]
    with pytest.raises(KeyError, match="never ran"):
        run.series("lstm.0.cell")
    with pytest.warns(RecordingWarning, match="no part|part or a call named 'lstm:7'"):
        record(Recurrent, "lstm:7", SENTENCES, 4)


def test_a_branch_that_runs_late_takes_its_place_in_the_order():
    class Late(Side):
        def __init__(self):
            super().__init__(lambda x: x)
            self.first = nn.Identity()

        def forward(self, x):
            x = self.first(x)
            return self.out(self.side(x) if x.shape[0] == 8 else x)

    run = record(Late, "*")
    assert run.names() == ["first", "side", "out"]
    assert run.series("side").steps.tolist() == [2]


def test_taps_are_recorded_like_layers_and_do_nothing_without_a_probe():
    def build():
        return Side(lambda x: tap("halved", x / 2))

    assert record(build, None).names() == ["halved", "side", "out"]
    np.testing.assert_array_equal(record(build, "halved").series("halved").values[:], X / 2)
    assert record(build, "out").names() == ["out"]
    assert tap("anything", X) is X


@pytest.mark.fast
def test_layer_outputs_runs_in_eval_mode_and_restores_each_layers_mode():
    seed()
    network = nn.Sequential(nn.Linear(6, 5), nn.Dropout(0.5), nn.BatchNorm1D(5))
    network[0].training = False
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = layer_outputs(network, X)
    assert [layer.training for layer in network] == [False, True, True]
    assert list(found) == ["0", "1", "2"]
    assert not network[2]._mean.numpy().any()
    network.eval()
    np.testing.assert_array_equal(found["2"], network(paddle.to_tensor(X)).numpy())
    assert list(layer_outputs(nn.Linear(6, 2), X)) == ["network"]
