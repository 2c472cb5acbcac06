"""Run as `python -m tests.device.scenarios NAME DEVICE`, in a process that has the device."""

import ctypes
import inspect
import os
import sys

import numpy as np
import paddle
from paddle import nn

from hapi_probe import Probe
from tests.support import prepared, table

KINDS = ("outputs", "inputs", "gradients", "weights", "weight_gradients")
COUNTERS = ("copies_to_host", "bytes_to_host", "copies_to_device", "synchronisations")


def counts():
    plugin = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "libcounting.so"))
    return np.array([ctypes.c_long.in_dll(plugin, name).value for name in COUNTERS])


class ExplicitTraffic:
    """Counts what calls such as `numpy`, `item` and `synchronize` cause.

    The plug-in has no kernels, so each operation also copies and waits, which it would not on a
    real device. Those are left out.
    """

    def __init__(self):
        self.total, self._entered = np.zeros(4, int), []

    def __call__(self, frame, event, function):
        if event == "c_call":
            self._entered.append(counts())
        elif event in ("c_return", "c_exception") and self._entered:
            before = self._entered.pop()
            is_kernel = inspect.unwrap(getattr(paddle._C_ops, function.__name__, None)) is function
            runs_kernels = function.__name__ in (
                "run_backward",
                "_getitem_dygraph",
                "clone",
                "next",
            )
            if not (is_kernel or runs_kernels):
                self.total += counts() - before


def traffic_by_step(probe, way, read):
    model = prepared(metrics=paddle.metric.Accuracy())
    network, optimizer = model.network, model._optimizer
    x, y = map(paddle.to_tensor, table(64).arrays)

    def plain(step=None):
        loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if step is not None:
            step.log(loss=loss)

    def one_step():
        if way == "hapi":
            model.train_batch([x], [y])
        elif probe is None:
            plain()
        else:
            with probe.step() as step:
                plain(step)

    if probe is not None:
        attached = probe.attach(*([model] if way == "hapi" else [network, optimizer]), verbose=0)
    marks = [read()]
    for _ in range(7):
        one_step()
        marks.append(read())
    if probe is not None:
        attached.close()
        assert np.isfinite(probe.run.metrics()["loss"]).sum() == 7
    return np.diff(marks, axis=0)


def counting():
    for way in ("hapi", "plain"):
        probe = Probe("*", every=3, capture=KINDS, strict=True)
        added = traffic_by_step(probe, way, counts) - traffic_by_step(None, way, counts)
        assert not added[[1, 2, 4, 5]].any() and added[3].all(), (way, added)

        moved = {}
        for name, options in {"whole": {}, "reduced": {"reduce": lambda t: t[:, :1]}}.items():
            explicit = ExplicitTraffic()
            probe = Probe("1", every=3, strict=True, **options)
            sys.setprofile(explicit)
            read = lambda explicit=explicit: explicit.total.copy()  # noqa: E731
            added = traffic_by_step(probe, way, read) - traffic_by_step(None, way, read)
            sys.setprofile(None)
            assert added[[3, 6], 3].tolist() == [1, 1], (way, name, added)
            assert not added[[3, 6], 2].any(), (way, name, added)
            moved[name] = added[3, 1]
        assert moved["whole"] - moved["reduced"] == 64 * 11 * 4, moved


class Awkward(nn.Layer):
    def forward(self, x):
        holes = paddle.where(x > 1, paddle.full_like(x, float("nan")), x)
        large = paddle.tile(x.reshape([-1]), [400]) * paddle.linspace(0, 1, x.size * 400)
        return holes, x > 0, (x * 9).astype("int64"), x.astype("float16"), x * 0 + 5, x.sum(), large


def agreement():
    """What is summarised on the device is what NumPy finds in the stored tensors."""
    from hapi_probe.stats.fingerprint import fingerprint

    class Network(nn.Layer):
        def __init__(self):
            super().__init__()
            self.awkward, self.relu, self.out = Awkward(), nn.ReLU(), nn.Linear(6, 1000)

        def forward(self, x):
            self.awkward(x)
            return self.out(self.relu(x))

    probe, data = Probe("*", every=1, capture=KINDS, strict=True, health=False), table(40)
    prepared(Network).fit(data, batch_size=32, shuffle=False, verbose=0, callbacks=[probe])
    run, x = probe.run, data.arrays[0]
    np.testing.assert_array_equal(run.series("relu").values[:], np.maximum(x, 0))
    np.testing.assert_allclose(run.series("relu").digest(0).active, (x[:32] > 0).mean(axis=0))
    assert run.series("out").samples.tolist() == list(range(40))
    assert len(run.names()) == 9 and len(run.hardest(3, "train")) == 3
    stored = run.series("weights", "fingerprints").at(1)[0]
    np.testing.assert_allclose(stored, fingerprint(run.series("out.weight", "weights").at(1)), 1e-4)
    for series in (run.series(name, kind) for kind in KINDS for name in run.names(kind)):
        values = series.at(0).astype("float64")
        finite = values[np.isfinite(values)]
        expected = [values.size, finite.min(), finite.max(), finite.mean(), np.abs(finite).mean()]
        expected += [finite.std(), (values == 0).mean(), values.size - finite.size]
        found = [column[0] for column in series.summary.values()]
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12, err_msg=series.name)
        histogram, edges = series.histogram(0)
        assert histogram.sum() == finite.size
        assert np.abs(histogram - np.histogram(finite, edges)[0]).max() <= 0.01 * finite.size


def causes():
    """A fault of each sort of evidence is named from a device's tensors, and nothing else is."""
    from benchmarks.training_rules.__main__ import FAULTS, HEALTHY, is_right, outcome

    for name in (
        "features_are_detached",
        "softmax_in_forward",
        "cleared_once_in_an_epoch",
        "statistics_are_put_back_on_each_step",
        "mask_of_0_and_255",
        "labels_are_read_one_row_late",
        "gradients_are_cleared_by_hand",
    ):
        case = (FAULTS | HEALTHY)[name]
        findings = outcome(case, "convolutional")[0]
        assert is_right(case, findings), (name, findings)


if __name__ == "__main__":
    paddle.set_device(sys.argv[2])
    globals()[sys.argv[1]]()
