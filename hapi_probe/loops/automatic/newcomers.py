"""Recognise a network that belongs to the running step, although its group does not show that.

A network with the shapes of another is at first taken for a copy that runs in steps of its own.
"""

from __future__ import annotations

from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.networks import Groups


def is_second_model(running: OpenStep, arrival: Arrival, groups: Groups) -> bool:
    """Return True if a network outside the step's group is about to train on its batch."""
    network = arrival.outer.network
    if not (running.counts.updates and arrival.looks_like_training) or network in running.group:
        return False
    return groups.takes_turns(network) and running.shares_inputs(arrival)


def follows_teacher(running: OpenStep, arrival: Arrival, groups: Groups) -> bool:
    """Return True if `arrival` shows that the step began with a teacher or a target network.

    That network may have been given the place and the names of the trained one.
    """
    outcome, network = running.outcome, arrival.outer.network
    if not (running.has_graph or network in running.group):
        return groups.is_trained(network)
    if outcome.origin in outcome.feed.modes or outcome.ran_backward or arrival.in_a_graph:
        return False
    if not arrival.looks_like_training or (running.has_graph and running.holders):
        return False
    return groups.is_trained(network) and groups.stands_in(running.first_network, running.group)
