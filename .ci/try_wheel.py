"""Run outside the checkout: the README's example, a NaN with its replay, `show` on a live run."""

import json
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import paddle

import hapi_probe
from hapi_probe import Probe, open_run

CHECKOUT = Path(__file__).resolve().parent.parent
assert "site-packages" in Path(hapi_probe.__file__).parts, hapi_probe.__file__


def shown(path):
    command = [sys.executable, "-m", "hapi_probe", "show", path, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


readme = (CHECKOUT / "README.md").read_text("utf-8")
example = {"__name__": "__main__"}
exec(re.search(r"^```python\n(.*?)^```", readme, re.M | re.S)[1], example)
assert open_run("runs/lenet").series("fc.1").at(50).shape == (64, 84)
assert shown("runs/lenet")["status"] == "finished"

nan = runpy.run_path(str(CHECKOUT / "examples" / "find_nan.py"))["again"]
assert (nan.reproduced, nan.layer, nan.samples) == (True, "standardise", [1234]), nan


class Viewer(paddle.callbacks.Callback):
    """Looks at the run in the middle of training, and then keeps its marker open to the end."""

    def on_train_batch_end(self, step, logs=None):
        if step == 5:
            deadline = time.monotonic() + 60
            while not len(open_run("runs/live").metrics().get("step", ())):
                assert time.monotonic() < deadline, "nothing was committed"
                time.sleep(0.1)
            assert shown("runs/live")["status"] == "running"
            self.marker = Path("runs/live/rank0/zarr.json").open("rb")  # noqa: SIM115


viewer, probe = Viewer(), Probe("fc.1", out="runs/live", every=1, strict=True)
example["model"].fit(example["test"], batch_size=50, verbose=0, callbacks=[probe, viewer])
viewer.marker.close()
run = open_run("runs/live")
assert (run.status, run.series("fc.1").values.shape) == ("finished", (500, 84))
print(f"The wheel works on {sys.platform}, Python {sys.version.split()[0]}.")
