"""Find which networks a script's steps run, group them, and name their layers."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe.bridge import graph, layers, live
from hapi_probe.bridge.gradients import gradient_of, parameters_of
from hapi_probe.capture.selection import Selection
from hapi_probe.errors import UnknownNameError
from hapi_probe.trace.weights import held_by

# A script that makes a network on every step must not have the heap searched on every step.
_MOST_SEARCHES, _MOST_MEMBERS = 16, 16


class BareTensors(Layer):
    """A placeholder for the network of a script that trains plain tensors and calls no layer."""

    def __init__(self, weights: Sequence[Any]) -> None:
        super().__init__()
        self.weights = list(map(weakref.ref, weights))  # those that were found, of its first loss


class Group:
    """The networks that run in the same steps, and the optimizers of their weights."""

    def __init__(self, members: Sequence[Layer]) -> None:
        self.members = list(members)
        self.network = members[0] if len(members) == 1 else layers.Networks(members)
        self.optimizers: list[Optimizer] = []
        # For each optimizer's id, a number that is the same for its like in another group.
        self.roles: dict[int, int] = {}
        self.updates = 0
        self.used: set[int] = set()  # the ids of the optimizers that made them
        self.has_spare = False  # an optimizer gave way to another before it had made any update
        self.owners = _owners(members)
        self._weights = {id(member): live.weights_in(member) for member in members}
        self._holders: dict[int, set[int]] = {}

    def __contains__(self, network: Layer) -> bool:
        return id(network) in self._weights

    def holders(self, network: Layer) -> set[int]:
        """Return the ids of the optimizers that hold weights of the member `network`."""
        return self._holders.get(id(network), set())

    def add(self, optimizer: Optimizer, *, replacing: bool = False) -> bool:
        """Add `optimizer`, and return False if it is already known or has no weights.

        It takes the place of an optimizer that holds some of the same weights, if that has made no
        update or with `replacing`.
        """
        is_known = any(optimizer is known for known in self.optimizers)
        if is_known or not (own := held_by([optimizer])):  # one without weights wraps another
            return False
        same = [n for n, known in enumerate(self.optimizers) if own & held_by([known])]
        same = [n for n in same if replacing or id(self.optimizers[n]) not in self.used]
        if same:
            self.has_spare |= id(self.optimizers[same[0]]) not in self.used
            self.optimizers[same[0]] = optimizer
        else:
            self.optimizers.append(optimizer)
        self._holders = {
            key: {id(each) for each in self.optimizers if weights & held_by([each])}
            for key, weights in self._weights.items()
        }
        shapes = [tuple(tuple(p.shape) for p in parameters_of(each)) for each in self.optimizers]
        self.roles = {
            id(each): hash((shapes[n], shapes[:n].count(shapes[n])))
            for n, each in enumerate(self.optimizers)
        }
        return True

    def add_matching(self, optimizers: Sequence[Optimizer]) -> None:
        """Add those of `optimizers` that hold weights of a member."""
        weights = set().union(*self._weights.values())
        for optimizer in optimizers:
            if weights & held_by([optimizer]):
                self.add(optimizer, replacing=True)


class Groups:
    """Sorts the networks that a script calls into groups.

    A copy that runs in steps of its own, such as an EMA or the next fold's network, takes the place
    and the names of the network with the same shapes. Any other network joins the group, unless it
    comes with a new optimizer, as the next trial of a search does. A copy that is trained in turn
    with the original joins the group too.

    A network that is not trained, and is not the first to run in its step, is recorded from its
    second step on, unless the `layers` option names it.
    """

    def __init__(self, optimizers: live.Optimizers, chosen: Any) -> None:
        self._optimizers, self._chosen = optimizers, chosen
        self.recent: list[Group] = []  # the latest first; at most two are kept alive
        self._found: weakref.WeakKeyDictionary[Layer, weakref.ref[Layer]] = (
            weakref.WeakKeyDictionary()
        )
        self._joining: list[Layer] = []
        self._searches = 0
        self._seen_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.has_new_optimizer = False

    def is_network(self, layer: Layer) -> bool:
        return self._group_of(layer) is not None

    def _group_of(self, network: Layer) -> Group | None:
        for group in self.recent:
            if network in group:
                return group
        return None

    def network_of(self, layer: Layer, trains: bool) -> Layer | None:
        """Return the network that `layer` is or belongs to, or None if it is not to be followed.

        `trains` says whether the call looks like training.
        """
        for group in self.recent:
            if (owner := group.owners.get(id(layer))) is not None:
                return owner
        if layer in self._found and (owner := self._found[layer]()) is not None:
            return owner
        if not (weights := live.weights_in(layer)):
            return None
        members = [member for group in self.recent for member in group.members]
        if not trains and any(weights == live.weights_in(member) for member in members):
            return None  # a wrapper, as for export: the network inside it keeps its names
        owner = layer
        if not any(_are_alike(layer, member) for member in members):
            # A layer that only refers to the network, as a loss may, has no weights beyond its.
            larger = [(live.weights_in(each), each) for each in self._search()]
            around = [
                (len(held), number)
                for number, (held, each) in enumerate(larger)
                if held > weights and id(layer) in _owners([each])
            ]
            owner = larger[min(around)[1]][1] if around else layer
        self._found[layer] = weakref.ref(owner)
        return owner

    def is_trained(self, network: Layer) -> bool:
        """Return True if a live optimizer holds a weight of `network`."""
        return bool(live.weights_in(network) & held_by(self._optimizers.alive()))

    def takes_turns(self, network: Layer) -> bool:
        """Return True if `network` is trained beside the latest group's, and not after them.

        It then comes with an old optimizer, before any of those has had a second update.
        """
        group = self.recent[0] if self.recent and not self.has_new_optimizer else None
        is_early = group is not None and 0 < group.updates <= len(group.optimizers)
        return is_early and self.is_trained(network)

    def stands_in(self, network: Layer, group: Group) -> bool:
        """Return True if the untrained `network` may have a trained one's place in `group`."""
        if group.holders(network) or self._searches > _MOST_SEARCHES:
            return False
        inside = set().union(*map(live.weights_in, group.members))
        outside = (p for each in self._optimizers.alive() for p in parameters_of(each))
        shapes = {tuple(p.shape) for p in outside if id(p) not in inside}
        return all(tuple(p.shape) in shapes for p in layers.named_parameters(network).values())

    def has_optimizer_for(self, losses: Sequence[Any]) -> bool:
        """Return True if `losses` were computed from weights that a live optimizer holds."""
        held = [weight for each in self._optimizers.alive() for weight in parameters_of(each)]
        return bool(held) and graph.comes_from(losses, held)

    def held(self) -> list[weakref.ref[Any]]:
        """Return a reference to each network and optimizer that the groups keep alive."""
        return [weakref.ref(x) for each in self.recent for x in (*each.members, *each.optimizers)]

    def drop(self, ids: set[int]) -> None:
        """Forget the groups that hold an object with one of these ids."""
        self._joining = []
        self.recent = [
            each
            for each in self.recent
            if ids.isdisjoint(map(id, (*each.members, *each.optimizers)))
        ]

    def join(self, network: Layer) -> None:
        """Add `network` to the group of the next step that begins."""
        if not any(network is each for each in self._joining):
            self._joining.append(network)

    def group_for(self, network: Layer) -> Group:
        """Return the group of a step that begins with a call of `network`."""
        group = self._group_of(network)
        if group is None:
            group = Group(self._members_with(network))
        if self._joining:
            joining, self._joining = self._joining, []
            new = [each for each in joining if each not in group]
            if new and len(group.members) < _MOST_MEMBERS:
                self.recent = [each for each in self.recent if each is not group]
                group = Group(_outermost([*group.members, *new]))
        if self.has_new_optimizer and _owners(group.members).keys() != group.owners.keys():
            self.recent = [each for each in self.recent if each is not group]
            group = Group(group.members)  # a layer was replaced, as for fine-tuning
        if not self.recent or group is not self.recent[0]:
            if group not in self.recent:
                group.add_matching(self._optimizers.alive())
                if self.has_new_optimizer and group.optimizers:
                    self.recent = []  # the next fold has begun, and the last one may be dropped
            self.recent = [group, *(each for each in self.recent if each is not group)][:2]
        if self.has_new_optimizer:
            self.has_new_optimizer = False
            made = self._new_optimizers()
            self._seen_optimizers.update(made)
            for each in self.recent:
                each.add_matching(made)
        return group

    def _new_optimizers(self) -> list[Optimizer]:
        return [each for each in self._optimizers.alive() if each not in self._seen_optimizers]

    def _members_with(self, network: Layer) -> list[Layer]:
        """Return the members of a new group that includes `network`."""
        if self.recent:
            members = list(self.recent[0].members)
            if self._is_next_trial(network, members):
                return [network]
        else:
            self._seen_optimizers.update(self._optimizers.alive())
            members = self._trained_beside(network)
        if not any(network is member for member in members):
            alike = [n for n, member in enumerate(members) if _are_alike(network, member)]
            if (alike and not self.takes_turns(network)) or len(members) >= _MOST_MEMBERS:
                members[alike[0] if alike else -1] = network
            else:
                members.append(network)
        members = _outermost(members)
        return members if self.recent else self._with_chosen(members)

    def _is_next_trial(self, network: Layer, members: list[Layer]) -> bool:
        """Return True if `network` has a new optimizer, and other shapes than `members`."""
        held = held_by(self._new_optimizers())
        return bool(held & live.weights_in(network)) and not any(
            held & live.weights_in(each) or _are_alike(network, each) for each in members
        )

    def _trained_beside(self, network: Layer) -> list[Layer]:
        """Return the networks that are probably trained along with `network`, as in a GAN.

        They join the group at once, so that the first step has their layers. Others join when they
        run.
        """
        own = live.weights_in(network)
        if held_by(self._optimizers.alive()) - own:
            live.collect_garbage()  # they may be the remains of an earlier experiment
        optimizers = self._optimizers.alive()
        held = held_by(optimizers)
        shared = held_by([each for each in optimizers if own & held_by([each])])
        members, taken = [network] if own & held else [], set(own)
        for other in sorted(self._search() if held - own else (), key=_first_weight):
            weights = live.weights_in(other)
            is_earlier = _has_gradients(other)  # perhaps of an experiment that is over
            belongs = weights & shared or not (is_earlier or _are_alike(other, network))
            if belongs and weights & held - taken and not weights >= own:
                members.append(other)
                taken |= weights
        return members[:_MOST_MEMBERS]

    def _with_chosen(self, members: list[Layer]) -> list[Layer]:
        """Return `members`, plus any network that has not run but that `layers` names a part of."""
        if not (missing := self._missing(members)):
            return members
        for other in self._search():
            larger = [*members, other]
            is_new = not any(live.weights_in(other) & live.weights_in(each) for each in members)
            if is_new and (fewer := self._missing(larger)) < missing:
                members, missing = larger, fewer
        return members

    def _missing(self, members: list[Layer]) -> int:
        """Return how many names in the `layers` option match nothing in `members`."""
        with contextlib.suppress(UnknownNameError):
            return len(Selection(self._chosen, Group(members).network).unknown)
        return _MOST_MEMBERS

    def _search(self) -> list[Layer]:
        self._searches += 1
        return live.outermost_networks() if self._searches <= _MOST_SEARCHES else []


def _owners(members: Sequence[Layer]) -> dict[int, Layer]:
    """Map the id of each layer to the first of `members` that holds it."""
    inside = ((member, layers.named_layers(member).values()) for member in reversed(members))
    return {id(layer): member for member, found in inside for layer in found}


def _outermost(members: list[Layer]) -> list[Layer]:
    """Return `members` without those that are a sublayer of another."""
    inner = {key for member in members for key in _owners([member]) if key != id(member)}
    return [member for member in members if id(member) not in inner]


def _has_gradients(network: Layer) -> bool:
    return any(gradient_of(p) is not None for p in layers.named_parameters(network).values())


def _first_weight(network: Layer) -> tuple[str, int, str]:
    """Return a sort key that, unlike the heap's order, is the same in every run and rank."""
    name = next(iter(layers.named_parameters(network).values())).name
    return type(network).__name__, len(name), name


def _are_alike(one: Layer, other: Layer) -> bool:
    shapes = (
        {name: tuple(parameter.shape) for name, parameter in layers.named_parameters(each).items()}
        for each in (one, other)
    )
    return next(shapes) == next(shapes)
