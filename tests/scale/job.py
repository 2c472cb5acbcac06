"""A two-rank job: `python -m paddle.distributed.launch ... job.py SCENARIO OUT`.

Each rank leaves its ground truth, taken by a plain hook, in truth<rank>.npz.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler

from hapi_probe import Probe
from tests.loops.test_pass_figures import METRICS, Printed, sorted_by_class
from tests.support import Rows, hook_outputs, mlp, prepared, seed, table, weights

TRAIN, TEST = table(37), table(21, seed=1)  # neither divides by two ranks


def save_truth(network, seen, **more):
    outputs = {f"train{step}": output for step, output in enumerate(seen["1", True])}
    final = network(paddle.to_tensor(TEST.arrays[0])).numpy()
    np.savez(f"truth{paddle.distributed.get_rank()}.npz", final=final, **outputs, **more)


def hapi(out):
    def train(*callbacks):
        model = prepared(metrics=paddle.metric.Accuracy())
        seen = None if callbacks else hook_outputs(model.network, ["1"])
        model.fit(TRAIN, TEST, batch_size=4, epochs=2, callbacks=list(callbacks), log_freq=99)
        return model, seen

    bare, seen = train()
    probe = Probe("*", out, every=1, capture=("outputs", "weights"), check="full", strict=True)
    model, _ = train(probe)
    assert weights(model.network) == weights(bare.network)
    model.evaluate(TEST, batch_size=4, verbose=0, callbacks=[probe])
    model.predict(Rows(TEST.arrays[0]), batch_size=4, verbose=0, callbacks=[probe])
    bare.network.eval()
    save_truth(bare.network, seen)


def plain(out, die_at=None):
    paddle.distributed.init_parallel_env()
    seed()
    inner = mlp()
    seen, network = hook_outputs(inner, ["1"]), paddle.DataParallel(inner)
    optimizer = paddle.optimizer.SGD(0.1, parameters=network.parameters())
    probe, losses = Probe("*", out, every=1, capture=("outputs", "weights"), strict=True), []

    def loader(data):
        return DataLoader(data, batch_sampler=DistributedBatchSampler(data, 4, shuffle=True))

    with probe.attach(network, optimizer):
        batches = probe.watch(loader(TRAIN))
        for x, y in (batch for _ in range(2) for batch in batches):
            if len(losses) == die_at and paddle.distributed.get_rank() == 1:
                time.sleep(4)  # until a commit has passed
                os.kill(os.getpid(), signal.SIGKILL)
            with probe.step() as step:
                loss = nn.functional.cross_entropy(network(x), y)
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                step.log(loss=loss)
            losses.append(loss.item())
        network.eval()
        for x, _ in probe.watch(loader(TEST), "eval"):
            with probe.step("eval"), paddle.no_grad():
                network(x)
    save_truth(inner, seen, losses=losses)


def metrics(out):
    rank = paddle.distributed.get_rank()
    for kind, make in enumerate(METRICS.values()):
        probe, printed, seen = Probe([], f"{out}{kind}"), Printed(), []
        reader = paddle.callbacks.Callback()
        reader.on_eval_end = lambda _, p=probe, s=seen: s.append(
            p.run.epochs("eval")["batch_size"][-1]
        )
        data = table(37, classes=2), sorted_by_class(21)
        make().fit(*data, batch_size=4, epochs=2, verbose=0, callbacks=[probe, printed, reader])
        assert seen == [21, 21]
        Path(f"printed{kind}-{rank}.json").write_text(json.dumps(printed.logs))


def death(out):
    plain(out, die_at=3)


def bad_label(out):
    TRAIN.arrays[1][23] = 77
    prepared().fit(TRAIN, batch_size=4, verbose=0, callbacks=[Probe(out=out, check="full")])


def nan(out):
    TRAIN.arrays[0][5, 0] = np.nan  # in rank 1's first batch
    probe = Probe(out=out, check=False, health="stop")
    prepared().fit(TRAIN, batch_size=4, shuffle=False, verbose=0, callbacks=[probe])


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else None)
