"""Run as `python -m tests.device.samples NAME DEVICE`: evaluation samples on a device."""

import sys

import numpy as np
import paddle

from hapi_probe import Probe
from tests import images
from tests.device.scenarios import ExplicitTraffic
from tests.support import Rows, prepared


def evaluate(probe, data):
    """The model, and what each step copied and waited for."""
    model, explicit, marks = prepared(images.classifier), ExplicitTraffic(), []

    class Marks(paddle.callbacks.Callback):
        def on_eval_batch_end(self, step, logs=None):
            marks.append(explicit.total.copy())

    sys.setprofile(explicit)
    model.evaluate(data, 16, verbose=0, callbacks=[Marks(), *filter(None, [probe])])
    sys.setprofile(None)
    return model, np.diff(marks, axis=0)


def no_step_waits_and_the_hardest_are_right():
    rng = np.random.default_rng(0)
    pictures, y = rng.integers(0, 256, (90, 3, 8, 10)), rng.integers(0, 3, (90, 1))
    data = Rows((pictures / 255).astype("float32"), y)
    probe = Probe(eval_every=3, strict=True, health=False)
    model, traffic = evaluate(probe, data)
    added = traffic - evaluate(None, data)[1]  # of the steps 1 to 5
    assert not added[[0, 1, 3, 4]].any() and added[2, 3] == 1, added
    scores = model.network(paddle.to_tensor(data.arrays[0])).numpy().astype("float64")
    losses = np.log(np.exp(scores).sum(1)) - scores[range(90), y[:, 0]]
    np.testing.assert_allclose(probe.run.samples()["loss"], losses, rtol=1e-4)
    hardest = images.described(probe.run)["hardest"]
    assert [sample["index"] for sample in hardest] == np.argsort(-losses)[:24].tolist()
    for sample in hardest:
        shown = images.pixels(sample["fields"][0]["png"])
        np.testing.assert_array_equal(shown, pictures[sample["index"]].transpose(1, 2, 0))


if __name__ == "__main__":
    paddle.set_device(sys.argv[2])
    globals()[sys.argv[1]]()
