"""`hapi-probe run` under the launcher, on two real ranks."""

import sysconfig
from pathlib import Path

import pytest

from hapi_probe import open_run
from tests.automatic.parts import assert_true_indices, epochs
from tests.scale.launching import launch

SCRIPT = """
import paddle
from tests.automatic.parts import *

seed()
inner, optimizer = made()
inner(paddle.ones([1, 6]))  # before the ranks have met
paddle.distributed.init_parallel_env()
if paddle.distributed.get_rank() == 0:
    evaluate(inner, arrays(8))  # on one rank alone
network, data = paddle.DataParallel(inner), numbered()
sampler = paddle.io.DistributedBatchSampler(data, 4, shuffle=True)
for epoch in range(2):
    train(network, optimizer, DataLoader(data, batch_sampler=sampler))
"""


@pytest.mark.slow
def test_the_ranks_write_one_run():
    Path("train.py").write_text(SCRIPT)
    command = Path(sysconfig.get_path("scripts"), "hapi-probe")
    status, printed = launch("run", "--layers", "seen", "--every", "1", "train.py", program=command)
    assert status == 0, printed
    assert ["hapi-probe:" in text for text in printed] == [True, False]
    (folder,) = Path("runs").iterdir()
    run = open_run(folder)
    assert (run.status, run.ranks, epochs(run)) == ("finished", [0, 1], [0] * 4 + [1] * 4)
    assert sorted(run.series("seen").select(epoch=1).samples) == list(range(32))
    assert_true_indices(run)
