"""Every validation sample and its preview, from a `paddle.Model` in static mode."""

import numpy as np
import pytest

from hapi_probe import Probe
from tests import images
from tests.static.model_parts import Net, dynamic_outputs, prepared, state
from tests.support import table

pytestmark = [pytest.mark.fast, pytest.mark.compat]


def test_batches_that_are_not_recorded_keep_their_samples():
    data, model, probe = table(20), prepared(), Probe("fc.1", eval_every=100, strict=True)
    model.evaluate(data, batch_size=8, verbose=0, callbacks=[probe])
    x, y = data.arrays
    scores = dynamic_outputs(Net, state(model.network), x, ["fc.1"])["fc.1"]
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(20), y[:, 0]]
    np.testing.assert_allclose(probe.run.samples()["loss"], losses, rtol=1e-4)
    assert probe.run.series("fc.1", mode="eval").steps.tolist() == [0]
    top = images.described(probe.run)["hardest"][0]
    assert top["index"] == losses.argmax()
    shown = np.array(top["fields"][0]["text"].split(), float)
    np.testing.assert_allclose(shown, x[top["index"]], rtol=1e-3)
