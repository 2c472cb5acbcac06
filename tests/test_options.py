import json

import pytest

from hapi_probe import OptionError, Probe, RunNotFoundError
from tests.support import prepared, table

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    "wrong",
    [
        {"every": 0},
        {"every": 2.5},
        {"every": True},
        {"eval_every": -1},
        {"capture": "output"},
        {"capture": ()},
        {"reduce": {"fc": 3}},
        {"max_rows": 0},
        {"check": True},
        {"health": "raise"},
        {"profile": [1, 2]},
        {"if_exists": "overwrite"},
        {"max_bytes": "1GB"},
        {"out": ""},
        {"ignore": "no-such-code"},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_by_name(wrong):
    with pytest.raises(OptionError, match=f"`{next(iter(wrong))}`"):
        Probe(**wrong)


def test_schedules_may_be_functions_and_the_root_records_the_options():
    probe = Probe("2", every=lambda step: step in (1, 6), eval_every=lambda batch: batch == 1)
    with pytest.raises(RunNotFoundError):
        probe.run  # noqa: B018
    prepared().fit(table(), table(), batch_size=16, epochs=2, verbose=0, callbacks=[probe])
    assert probe.run.series("2").steps.tolist() == [1, 6]
    assert probe.run.series("2", mode="eval").steps.tolist() == [1, 5]
    root = json.loads((probe.path / "zarr.json").read_text())["attributes"]
    assert (root["options"]["layers"], root["options"]["every"]) == ("2", "<<lambda>>")
    assert (root["format_version"], root["device"], root["layers"]["1"]) == (3, "cpu", "ReLU")
