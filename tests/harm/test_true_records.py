"""A sample index is right or -1, and is kept wherever it can be known."""

import itertools
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader
from paddle.io.dataloader.collate import default_collate_fn
from paddle.nn import functional as F

from hapi_probe import HealthWarning, Probe, RecordingWarning, tap
from tests.platforms import FORKS
from tests.support import Rows, prepared, seed

pytestmark = pytest.mark.compat

SIZE = 44


def numbered(width=6):
    """The first feature is the sample's index, so a stored row says which sample it is."""
    x = np.random.default_rng(0).random((SIZE, width), "float32") + 1
    x[:, 0] = np.arange(SIZE)
    return Rows(x, np.arange(SIZE) % 3)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Identity(), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(F.relu(self.first(x)) / 50)

    def score(self, x):
        return self.forward(x)


def known_share(series, scale=1):
    """The share of rows with an index, having checked that each index is right."""
    rows, samples = series.values[:], series.samples[:]
    truth = np.rint(rows.reshape(len(rows), -1)[:, 0] * scale)
    assert ((samples == truth) | (samples == -1)).all(), (samples, truth)
    return (samples >= 0).mean()


def one_at_a_time(batches):
    return ([batch] for batch in batches)


def ahead(count):
    def groups(batches):
        waiting = []
        for batch in batches:
            waiting.append(batch)
            if len(waiting) > count:
                yield [waiting.pop(0)]
        yield from one_at_a_time(waiting)

    return groups


def pairs_fetched_first(batches):
    batches = iter(batches)
    return iter(lambda: list(itertools.islice(batches, 2)), [])


def pairs_fetched_inside(batches):
    batches = iter(batches)
    return (itertools.islice(batches, 2) for _ in range(3))


def backwards(batches):
    return one_at_a_time(list(batches)[::-1])


LOOPS = [one_at_a_time, ahead(1), ahead(3), pairs_fetched_first, pairs_fetched_inside, backwards]
# name: (how the network gets x, what its first feature was divided by, whether rows keep order)
FEEDS = {
    "as it is": (lambda net, x: net(x), 1, True),
    "forward": (lambda net, x: net.forward(x), 1, True),
    "a method": (lambda net, x: net.score(x / 2), 2, True),
    "scaled": (lambda net, x: net(x.astype("float64").astype("float32") / 4), 4, True),
    "through NumPy": (lambda net, x: net(paddle.to_tensor(x.numpy())), 1, True),
    "flipped": (lambda net, x: net(x.flip(0)), 1, False),
    "rolled, in forward": (lambda net, x: net.forward(x.roll(1, 0)), 1, False),
}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("loop", LOOPS)
def test_an_index_follows_the_call_that_its_batch_fed(loop, feed):
    seed()
    call, scale, in_order = FEEDS[feed]
    network, probe = Net(), Probe(["first", "fed"], every=1, check=False, dashboard=False)
    with probe.attach(network, verbose=0):
        for group in loop(probe.watch(DataLoader(numbered(), batch_size=8, shuffle=True))):
            with probe.step():
                for x, _ in group:
                    call(network, tap("fed", x))
    run = probe.run
    for name in run.names():
        share = known_share(run.series(name), scale if "first" in name else 1)
        if "first" in name or (loop is one_at_a_time and in_order):
            assert share == in_order, name
    assert in_order or "could not be shown" in run.notes[0]
    assert run.metrics()["batch_size"].sum() == SIZE or not (in_order or loop is one_at_a_time)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("feed", ["as it is", "scaled"])
def test_a_steps_size_is_right_when_it_is_not_recorded_too(loop, feed):
    network, probe, sizes = Net(), Probe([], every=lambda step: False, check=False), []
    with probe.attach(network, verbose=0):
        for group in loop(probe.watch(DataLoader(numbered(), batch_size=8))):
            with probe.step():
                sizes.append(sum(len(FEEDS[feed][0](network, x)) for x, _ in group))
    assert probe.run.metrics()["batch_size"].tolist() == sizes


@pytest.mark.parametrize("bad", [3, 11, 42])
@pytest.mark.parametrize("feed", ["as it is", "scaled", "flipped"])
@pytest.mark.parametrize("loop", [ahead(1), pairs_fetched_first, pairs_fetched_inside])
def test_an_innocent_sample_is_never_blamed(loop, feed, bad):
    data, network, probe = numbered(), Net(), Probe([], check=False, dashboard=False)
    data.arrays[0][bad, 1] = np.inf
    optimizer = paddle.optimizer.SGD(parameters=network.parameters())
    with pytest.warns(HealthWarning), probe.attach(network, optimizer, verbose=0):
        for group in loop(probe.watch(DataLoader(data, batch_size=8))):
            with probe.step():
                sum(F.cross_entropy(FEEDS[feed][0](network, x), y) for x, y in group).backward()
                optimizer.step()
                optimizer.clear_grad()
    (finding,) = probe.run.findings
    assert (finding.layer, finding.samples) == ("input", [bad] if FEEDS[feed][2] else [])


def test_noise_is_no_sample_and_a_network_that_feeds_another_passes_its_indices_on():
    nets = nn.LayerDict({name: nn.Sequential(nn.Identity()) for name in ("encode", "head", "draw")})
    probe = Probe("*.0", every=1)
    with probe.attach(nets, verbose=0):
        for x, _ in probe.watch(DataLoader(numbered(), batch_size=8)):
            with probe.step() as step:
                nets["draw"](paddle.rand(x.shape))
                step.samples(loss=nets["head"](F.relu(nets["encode"](x)))[:, 0])
    run = probe.run
    assert known_share(run.series("encode.0")) == known_share(run.series("head.0")) == 1
    assert set(run.series("draw.0").samples) == {-1}
    assert run.samples("train")["index"].tolist() == run.samples("train")["loss"].tolist()


def test_batch_calls_that_read_ahead_or_sort_their_rows():
    model, probe = prepared(Net), Probe("first", every=1)
    with probe.attach(model, verbose=0):
        for ((x, y),) in ahead(1)(probe.watch(DataLoader(numbered(), batch_size=8))):
            model.train_batch([x.numpy()], [y])
        for x, y in probe.watch(DataLoader(numbered(), batch_size=8), "eval"):
            model.eval_batch([x.flip(0)], [y.flip(0)])
    assert known_share(probe.run.series("first")) == 1
    assert known_share(probe.run.series("first", mode="eval")) == 0


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("changes_values", [False, True])
@pytest.mark.parametrize("sorts_from", [0, 40, SIZE])
def test_a_collate_fn_that_only_sometimes_sorts(sorts_from, changes_values, workers):
    def collate(samples):
        x, y = default_collate_fn(samples[::-1] if samples[0][0][0] >= sorts_from else samples)
        return (x / 4, np.zeros_like(y)) if changes_values else (x, y)

    loader, probe = (
        DataLoader(numbered(), batch_size=4, collate_fn=collate, num_workers=workers),
        Probe("first"),
    )
    prepared(Net).evaluate(loader, verbose=0, callbacks=[probe])
    share = known_share(probe.run.series("first", mode="eval"), 4 if changes_values else 1)
    assert share == (sorts_from / SIZE if changes_values else 1)


class Square(nn.Layer):
    """Every axis is as long as the batch."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.turned, self.sorted, self.positions = nn.Identity(), nn.Identity(), nn.Embedding(4, 4)

    def forward(self, x):
        hidden = self.body(x)
        self.sorted(hidden.flip(0))
        return self.turned(hidden.T).T + self.positions(paddle.arange(4)).mean(0)


@pytest.mark.parametrize("check", ["quick", False])
def test_axes_that_only_have_the_batchs_length_get_no_indices(check):
    probe = Probe("**", every=1, check=check, capture=("inputs", "outputs", "gradients"))
    prepared(Square).fit(numbered(4), batch_size=4, shuffle=False, verbose=0, callbacks=[probe])
    for kind in ("inputs", "outputs", "gradients"):
        for name in probe.run.names(kind):
            expected = list(range(SIZE)) if name.startswith("body") else [-1] * SIZE
            assert probe.run.series(name, kind).samples.tolist() == expected, (kind, name)
    (note,) = (note for note in probe.run.notes if "no sample indices" in note)
    assert "'positions' (input)" in note and "'sorted'" in note


class Text(nn.Layer):
    """A token is its sample's index, and so is its embedding. One table has eight rows."""

    def __init__(self, arrange=lambda ids: ids):
        super().__init__()
        self.arrange, self.tokens, self.places = arrange, nn.Embedding(SIZE, 3), nn.Embedding(8, 3)
        self.tokens.weight.set_value(np.arange(SIZE, dtype="float32")[:, None].repeat(3, 1))
        self.named, self.padding, self.causal, self.pooled = (nn.Identity() for _ in range(4))

    def forward(self, ids, positions=None, causal=None):
        self.named(input=ids)
        self.padding(ids[:, :3].astype("float32"))
        hidden = self.tokens(self.arrange(ids))
        if positions is not None:
            self.causal(causal)
            hidden += 0 * self.places(positions)
        return self.pooled(hidden.mean(1))


def run_on_text(network, length, check, call=lambda network, batch: network(batch[0]), **loading):
    seed()
    ids = np.random.default_rng(0).integers(SIZE, size=(40, length))
    ids[:, 0] = np.arange(40)
    probe = Probe("*", every=1, check=check, capture=("inputs", "outputs"), dashboard=False)
    with warnings.catch_warnings(), probe.attach(network, verbose=0):
        # These two run only in the calls that are given positions.
        warnings.filterwarnings("ignore", "Chosen, and never ran on .*: 'places', 'causal'")
        for batch in probe.watch(DataLoader(Rows(ids), batch_size=8, shuffle=True, **loading)):
            with probe.step():
                call(network, batch)
                network.places.weight.set_value(network.places.weight + 1)  # as if it learnt
    return probe.run


@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("length", [5, 8, 9])
@pytest.mark.parametrize("arrange", [lambda ids: ids, lambda ids: ids[:, :-1]])
def test_integer_inputs_keep_their_indices(arrange, length, check):
    run = run_on_text(Text(arrange), length, check)
    for kind in ("inputs", "outputs"):
        assert known_share(run.series("tokens", kind)) == 1
        assert known_share(run.series("named", kind)) == 1
        assert known_share(run.series("padding", kind)) == 1
    assert not any("no sample indices" in note for note in run.notes)


@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("made_by", ["loop", "collate_fn"])
def test_positions_and_a_mask_that_are_passed_in_are_no_samples(made_by, check):
    shared = np.arange(8), np.tril(np.ones((8, 8), "float32"))
    if made_by == "loop":
        shared = [paddle.to_tensor(shared[0][::-1].copy()), paddle.rand([8, 8])]
        run = run_on_text(Text(), 8, check, lambda network, batch: network(*batch, *shared))
    else:
        run = run_on_text(
            Text(),
            8,
            check,
            lambda network, batch: network(*batch),
            collate_fn=lambda samples: (*default_collate_fn(samples), *shared),
        )
    for kind in ("inputs", "outputs"):
        assert known_share(run.series("tokens", kind)) == 1
        assert {*run.series("places", kind).samples, *run.series("causal", kind).samples} == {-1}
    assert run.series("pooled").samples.tolist() == run.series("tokens").samples.tolist()


@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("length", [5, 40])
def test_ids_that_the_network_sorts_get_no_indices(length, check):
    network = Text(lambda ids: ids[ids[:, 1].argsort()][:, :-1])
    network.places = nn.Embedding(9, 3)
    run = run_on_text(network, length, check)
    for kind in ("inputs", "outputs"):
        assert known_share(run.series("named", kind)) == 1
        assert {*run.series("tokens", kind).samples, *run.series("pooled", kind).samples} == {-1}
    assert "the network reorders" in run.notes[0]


@pytest.mark.parametrize(
    ("width", "augment", "kept"),
    [
        (6, lambda x: x.roll(1, 0), False),
        (64, lambda x: 0.7 * x + 0.3 * x.roll(1, 0), False),
        (4, lambda x: x + 0.01 * paddle.randn(x.shape), True),
        (64, lambda x: x + 0.01 * paddle.randn(x.shape), True),
    ],
)
def test_a_network_that_augments_in_training_alone(width, augment, kept):
    class Augmenting(nn.Sequential):
        def forward(self, x):
            return super().forward(augment(x) if self.training else x)

    model = prepared(lambda: Augmenting(nn.Identity(), nn.Linear(width, 3)))
    probe = Probe("0", every=1, dashboard=False)
    model.fit(numbered(width), numbered(width), batch_size=22, verbose=0, callbacks=[probe])
    assert known_share(probe.run.series("0")) == kept
    assert known_share(probe.run.series("0", mode="eval")) == 1


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("source", ["ids", "frames"])
def test_positions_of_a_sequence_that_the_network_makes_are_no_samples(source, check, every):
    class Shifting(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first = nn.Embedding(SIZE, 3) if source == "ids" else nn.Linear(1, 3)
            self.places = nn.Embedding(20, 3)

        def forward(self, x):
            return (self.first(x[:, :-1]) + self.places(paddle.arange(8))).mean(1)

    x, y = numbered(9).arrays
    data = Rows(x.astype("int64")[:40] if source == "ids" else x[:40, :, None], y[:40])
    probe = Probe("*", every=every, check=check, capture=("inputs", "outputs", "gradients"))
    prepared(Shifting).fit(data, batch_size=8, verbose=0, callbacks=[probe])
    for kind in ("inputs", "outputs", "gradients"):
        assert set(probe.run.series("places", kind).samples) == {-1}
    if source == "ids" or (check and FORKS):
        assert known_share(probe.run.series("first", "inputs")) == 1


def test_a_short_last_batch_leaves_the_note_on_lost_indices():
    class Narrowing(Net):
        def forward(self, x):
            return self.first(x[:, :3].flip(0))

    probe = Probe("first", every=1, check=False)
    prepared(Narrowing).fit(numbered(), batch_size=6, verbose=0, callbacks=[probe])
    assert set(probe.run.series("first").samples) == {-1}
    assert "'first' got no sample indices" in probe.run.notes[0]


@pytest.mark.parametrize("bad", [(0, 1), (19, 0), (21, 6)])
@pytest.mark.parametrize("way", ["time-major", "sorted"])
def test_a_nan_among_rows_that_are_no_samples_is_put_down_to_its_own(way, bad):
    class Recurrent(nn.Layer):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(2, 3, time_major=way == "time-major")

        def forward(self, x):
            if way == "time-major":
                return self.rnn(x.transpose([1, 0, 2]).log())[0][-1]
            order = x[:, 0, 1].argsort()
            return self.rnn(x[order].log())[0][:, -1][order.argsort()]

    x, probe = np.random.default_rng(0).random((24, 8, 2), "float32") + 1, Probe(check=False)
    x[bad[0], bad[1], 0] = -1
    with pytest.warns(HealthWarning):
        prepared(Recurrent).fit(
            Rows(x, np.arange(24) % 3), batch_size=8, shuffle=False, verbose=0, callbacks=[probe]
        )
    assert [f.samples for f in probe.run.findings if f.code == "non-finite"] == [[bad[0]]]


def test_a_constant_is_told_from_a_batch_by_watching():
    class WithTable(Net):
        def forward(self, x):
            tap("table", paddle.arange(12.0).reshape([4, 3]))
            return super().forward(x)

    probe = Probe(["table", "first"], every=1, check=False)
    prepared(WithTable).fit(numbered(), batch_size=4, verbose=0, callbacks=[probe])
    assert set(probe.run.series("table").samples) == {-1}
    assert known_share(probe.run.series("first")) == 1


@pytest.mark.parametrize("target", [lambda: [Net()], lambda: [prepared(Net)]])
def test_an_attached_loop_that_had_no_steps_says_so(target):
    probe = Probe()
    with pytest.warns(RecordingWarning, match="no steps"), probe.attach(*target(), verbose=0):
        for _ in probe.watch(DataLoader(numbered(), batch_size=8)):
            pass
    assert "no steps" in probe.run.notes[0]


def test_gradients_of_an_evaluation_are_stored():
    network, probe = Net(), Probe("head", capture="gradients")
    with probe.attach(network, verbose=0), probe.step("eval"):
        (3 * network(paddle.ones([2, 6]))).sum().backward()
    assert probe.run.series("head", "gradients", "eval").at(0).tolist() == [[3] * 3] * 2


@pytest.mark.parametrize("turns", [False, True])
def test_a_loader_subclass_that_reorders_one_field_gives_no_indices(turns):
    class Turning(DataLoader):
        def __iter__(self):
            return ([x.flip(0) if turns else x * 1, y] for x, y in super().__iter__())

    probe = Probe("first")
    prepared(Net).evaluate(Turning(numbered(), batch_size=22), verbose=0, callbacks=[probe])
    assert known_share(probe.run.series("first", mode="eval")) == (not turns)
