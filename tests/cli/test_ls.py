import json
from pathlib import Path

import pytest

from tests.store.writing import record, write

pytestmark = pytest.mark.fast


def write_created(path, created):
    write([record(0, {}, loss=1)], path)
    root = Path(path, "zarr.json")
    document = json.loads(root.read_text())
    document["attributes"]["created"] = created
    root.write_text(json.dumps(document))


def test_the_time_of_creation_is_shown_in_utc(cli):
    write_created("runs/shanghai", "2025-03-02T00:04:00+08:00")
    write_created("runs/undated", None)
    header, first, second = cli("ls").out.splitlines()
    assert "created (UTC)" in header and "2025-03-01 16:04" in first
    assert "unreadable" in second


def test_only_learning_rates_are_left_out_of_the_last_epoch(cli):
    write([record(0, {}, lr=0.1, lr_1=0.2, lr_auc=0.75, loss=2)])
    assert "train lr_auc 0.75 (mean of batches), loss 2 " in cli("ls", "run").out
