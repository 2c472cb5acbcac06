"""A program's parameters, and those of the layer that a variable came from."""

from __future__ import annotations

from collections.abc import Iterable

from hapi_probe.bridge.static import ir

_ADDITIONS = ("add", "elementwise_add")


def parameters_in(graph: ir.Graph) -> dict[str, bool]:
    """The key of each that the forward pass reads, in that order, and whether it is trained."""
    listed = {p.name: not p.stop_gradient for p in graph.program.global_block().all_parameters()}
    dense = [variable for variable in graph.variables.values() if not variable.obstacle]
    stored = {variable.key: variable.name for variable in dense if variable.role is ir.Role.STORED}
    # A loaded program has no parameters as such, and no optimizer whose state could pass for one.
    is_loaded = any(op.type == "fetch" for op in graph.ops)
    read = [key for op in graph.ops if op.forward for key in op.inputs if key in stored]
    if any(op.nests for op in graph.ops):
        read += [key for key, name in stored.items() if listed.get(name)]
    return {
        key: listed.get(stored[key], False) for key in read if is_loaded or stored[key] in listed
    }


def nearest_parameters(graph: ir.Graph, parameters: Iterable[str], keys: Iterable[str]) -> set[str]:
    """The last parameters on each way to these variables. A bias counts with its weight."""
    # For what does not depend on the data, such as a reshaped bias: the parameters it is made of.
    made_of = {key: {key} for key in parameters}
    from_data = {key for key, variable in graph.variables.items() if variable.role is ir.Role.FED}
    nearest: dict[str, set[str]] = {}
    for op in (op for op in graph.ops if op.forward):
        own = {parameter for key in op.inputs for parameter in made_of.get(key, ())}
        results = [key for key in op.outputs if graph.variables[key].role is not ir.Role.STORED]
        if from_data.isdisjoint(op.inputs):
            made_of.update(dict.fromkeys(results, own))
            continue
        if not own or op.type in _ADDITIONS:
            own = own.union(*(nearest.get(key, ()) for key in op.inputs))
        nearest.update(dict.fromkeys(results, own))
        from_data.update(results)
    found = made_of | nearest
    return {parameter for key in keys for parameter in found.get(key, ())}
