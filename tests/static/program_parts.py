"""Programs and ground truth for `test_program`."""

import contextlib
import types

import numpy as np
import paddle
import pytest
from paddle import nn, static
from paddle.nn import functional

from hapi_probe import Probe, tap
from tests.static.graphs import PIR, fresh
from tests.support import table


def old_ir_only():
    if PIR:
        pytest.skip("PIR has neither a BuildStrategy nor pruning")


def build(train=True, rate=0.01):
    """A network in the default program, with its parameters initialised."""
    ids = static.data("ids", [None], "int64")
    x = static.data("x", [None, 6], "float32")
    y = static.data("y", [None, 1], "int64")
    layer = nn.Linear(6, 12)
    first = functional.relu(nn.BatchNorm1D(12)(layer(x)) + nn.Embedding(50, 12)(ids))
    dropped = functional.dropout(first, 0.3)
    second = tap("hidden", functional.relu(nn.Linear(12, 5)(dropped)))
    loss = functional.cross_entropy(nn.Linear(5, 4)(second), y)
    main = static.default_main_program()
    clone = main.clone() if PIR else main.clone(for_test=True)
    update = paddle.optimizer.Adam(rate).minimize(loss) if train else None
    executor = static.Executor()
    executor.run(static.default_startup_program())
    return types.SimpleNamespace(**locals())


def feeds(size=8):
    x, y = table().arrays
    rows = [np.arange(50)[start : start + size] for start in range(0, 50, size)]
    return [{"ids": ids, "x": x[ids], "y": y[ids]} for ids in rows]


def weights(program):
    scope = static.global_scope()
    names = sorted(parameter.name for parameter in program.global_block().all_parameters())
    return [np.array(scope.find_var(name).get_tensor()).tobytes() for name in names]


def compilations(executor):
    cache = executor._executor_cache
    name = "_get_cached_program_and_executor" + "_pir_mode" * PIR
    return getattr(cache, name).cache_info().misses


def check_architecture(make, shape, layer_of, dtype="float32"):
    """A layer's output under the Probe is that of a fetch, and training is bit-identical."""
    rows = np.random.default_rng(0).uniform(0, 9, shape).astype(dtype)

    def train(probed, fetched=False):
        with fresh():
            network, seen = make(), []
            layer_of(network).register_forward_post_hook(lambda _, __, out: seen.append(out))
            output = network(static.data("x", [None, *shape[1:]], dtype))
            output = output[0] if isinstance(output, tuple) else output
            loss = paddle.mean(output * output)
            paddle.optimizer.Adam(0.01).minimize(loss)
            chosen = paddle.utils.flatten(seen)
            executor, probe = static.Executor(), Probe(chosen, every=2, strict=True)
            executor.run(static.default_startup_program())
            with probe.attach(executor) if probed else contextlib.nullcontext():
                fetches = chosen if fetched else [loss]
                got = [executor.run(feed={"x": rows}, fetch_list=fetches) for _ in range(3)]
            return got, weights(static.default_main_program()), probe

    bare, truth, (*probed, probe) = train(False), train(False, True)[0], train(True)
    assert probed == list(bare[:2])
    for step in (0, 2):
        stored = [probe.run.series(name).at(step) for name in probe.run.names()]
        assert sorted(x.tobytes() for x in stored) == sorted(x.tobytes() for x in truth[step])
