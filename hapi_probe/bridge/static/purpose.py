"""What a program is for: whether it reads data, whether it trains, and on which loss."""

from __future__ import annotations

import itertools
from typing import Any

import paddle
from paddle.base import core

from hapi_probe.bridge import nested
from hapi_probe.bridge.static import ir
from hapi_probe.bridge.static.fetch import RunCall

_ROLES = core.op_proto_and_checker_maker.OpRole
_LOSS = int(_ROLES.Forward) | int(_ROLES.Loss)


def is_fed_by_reader(program: Any) -> bool:
    """Whether its batches come from a loader inside the program, and not through `feed`."""
    return any(getattr(op, "type", None) == "read" for op in program.global_block().ops)


def size_of(program: Any) -> int:
    """It changes when a layer or an optimizer is added, and not when the program is run."""
    ops = program.global_block().ops
    if not isinstance(program, paddle.pir.Program):
        return len(ops)
    return len(ops) - sum(1 for _ in itertools.takewhile(_only_fetches, reversed(ops)))


def prunes(call: RunCall) -> bool:
    return bool(call.arguments.get("use_prune") or _fetched_operations(call))


def runs_updates(call: RunCall) -> bool:
    """A run that fetches operations keeps only those of the optimizer that are among them."""
    chosen = _fetched_operations(call)
    return not chosen or any("LearningRate" in op.input_names for op in chosen)


def _fetched_operations(call: RunCall) -> list[Any]:
    fetched = (item for _, item in nested.leaves(call.arguments.get("fetch_list")))
    return [item for item in fetched if isinstance(item, paddle.base.framework.Operator)]


def optimizers_in(graph: ir.Graph) -> list[str]:
    """The types of the operations that update weights, such as `adam`."""
    if graph.is_pir:
        found = [op for op in graph.program.global_block().ops if _takes_a_rate(op)]
        return list(dict.fromkeys(ir.type_of(op) for op in found))
    ops = [op for block in graph.program.blocks for op in block.ops]
    return list(dict.fromkeys(op.type for op in ops if "LearningRate" in op.input_names))


def trains(graph: ir.Graph) -> bool:
    return bool(optimizers_in(graph)) or any(op.updates for op in graph.ops)


def loss_of(graph: ir.Graph) -> ir.Variable | None:
    """The one number that the backward pass starts from."""
    ops = graph.program.global_block().ops
    if graph.is_pir:
        first = next((n for n, op in enumerate(ops) if op.name().endswith("_grad")), 0)
        seeds = [op for op in ops[:first] if op.name() == "pd_op.full_like"][-1:]
        keys = [ir.key_of(op.operand_source(0)) for op in seeds]
    else:
        marked = (op for op in ops if op.has_attr("op_role") and op.attr("op_role") == _LOSS)
        keys = [name for op in marked for name in op.output_arg_names]
    found = [graph.variables[key] for key in keys if key in graph.variables]
    single = [v for v in found if not v.obstacle and all(length == 1 for length in v.shape)]
    return single[0] if len(single) == 1 else None


def _takes_a_rate(op: Any) -> bool:
    return op.name().startswith("pd_op.") and "learning_rate" in op.get_input_names()


def _only_fetches(op: Any) -> bool:
    return ir.type_of(op) in ("fetch", "shadow_output")
