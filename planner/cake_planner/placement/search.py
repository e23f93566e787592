"""Searches for the devices to use and their order. It sees only layer counts and times.

Times are whole picoseconds, so that equal plans tie exactly.
"""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import prod
from typing import NamedTuple

SECOND = 10**12
MEASURED_HOP_SECONDS = 0.0015
"""What a second stage on the same host adds to a token, from docs/reference/performance.md."""
LAN_SECONDS = 0.0005
"""What a wired LAN is assumed to add to a hop."""
LOCAL_HOP = round(MEASURED_HOP_SECONDS * SECOND)
NETWORK_HOP = LOCAL_HOP + round(LAN_SECONDS * SECOND)
"""The time of a hop between two nodes. It replaces LOCAL_HOP and is not added to it."""

EXACT_SELECTIONS = 4096
"""The search is exhaustive up to this many subsets: any 12 devices, or more if some are equal."""
_ENDS = 12
_SPEED_FLOORS = 8


class Candidate(NamedTuple):
    """A device, as the search sees it."""

    node: str
    memory: int
    layer_time: int
    head_time: int
    as_first: int
    """How many layers fit if it is the first stage. `as_middle` and `as_last` give the same for a
    middle and a last stage."""
    as_middle: int
    as_last: int
    alone: bool
    """Whether the whole model fits on it."""
    slot: int
    delay: int = 0
    """A token crosses the node's link twice: on its way in and on its way out."""
    has_draft: bool = False
    least_first: int = 1
    """The fewest layers of a first stage. `as_first` is 0 if fewer fit."""

    @property
    def traits(self) -> tuple[object, ...]:
        """Everything but the slot, and so equal for interchangeable devices."""
        return self[:8] + self[9:]

    def within(self, limit: int, layers: int) -> "Candidate":
        """This device, with its capacities cut so that no stage takes longer than `limit`."""
        plain, with_head = limit // self.layer_time, (limit - self.head_time) // self.layer_time
        return Candidate(
            *self[:4],
            min(self.as_first, plain) * (plain >= self.least_first),
            min(self.as_middle, plain),
            min(self.as_last, max(with_head, 0)),
            self.alone and with_head >= layers,
            *self[8:],
        )


Order = Sequence[Candidate]


@dataclass(frozen=True)
class SplitSearch:
    """Chooses and orders a pipeline's devices. `hosts` are candidate devices, and not nodes."""

    layers: int
    min_stages: int
    needs_draft: bool = False
    """Whether an order must include the candidate that has the draft model."""

    def any_order(self, hosts: Sequence[Candidate]) -> Order | None:
        """Any order that holds the model. The search is complete: None means that no order does."""
        alone = ([host] for host in hosts if host.alone and self.min_stages == 1)
        if whole := next(filter(self._is_allowed, alone), None):
            return whole
        hosts = self._draft_first([host for host in hosts if host.as_middle])
        # A pipeline never returns to a node, so its two ends are on different nodes, or it uses
        # only one.
        attempts = chain(
            [(hosts, _cheapest_ends(hosts, lambda host: host.node))],
            ((own, _cheapest_ends(own, lambda host: host.slot)) for own in _by_node(hosts)),
        )
        for group, ends in attempts:
            most = self.layers + 1 - ends[0].least_first if ends else 0
            if ends and max(self.min_stages, 2) <= min(len(group), most):
                middle = [host for host in group if host not in ends][: most - 2]
                order = [ends[0], *middle, ends[1]]
                if sum(capacities(order)) >= self.layers and self._is_allowed(order):
                    return order
        return None

    def least_bottleneck(self, hosts: Sequence[Candidate]) -> list[Candidate]:
        """The candidates, each cut to the smallest stage time at which the model still fits."""
        limits = sorted(
            count * layer_time + head
            for layer_time, head_time in {(host.layer_time, host.head_time) for host in hosts}
            for count in range(1, self.layers + 1)
            for head in (0, head_time)
        )

        def within(limit: int) -> list[Candidate]:
            return [host.within(limit, self.layers) for host in hosts]

        least = bisect_left(limits, True, key=lambda limit: bool(self.any_order(within(limit))))
        return within(limits[least])

    def least_latency(self, hosts: Sequence[Candidate]) -> Order:
        """The order with the lowest latency that holds the model. A tie goes to the most memory."""
        hosts = sorted((host for host in hosts if host.as_middle), key=_fastest_first)
        best = self.any_order(hosts)
        assert best, "the caller has checked that the model fits"
        best_score = self._score(best)
        allowed = filter(self._is_allowed, self._selections(hosts))
        bounded = ((self._bound(chosen), chosen) for chosen in allowed)
        for bound, chosen in sorted(pair for pair in bounded if pair[0] < best_score):
            if bound >= best_score:
                break
            for order in _orders(chosen):
                if (score := self._score(order)) < best_score:
                    best, best_score = order, score
        return _canonical(best)

    def share(self, order: Order) -> list[int]:
        """Each stage's layer count. The fastest devices fill first, and equal ones by their
        memory."""
        if len(order) == 1:
            return [self.layers]
        counts, room = least_layers(order), capacities(order)
        for _ in range(self.layers - sum(counts)):
            _, _, stage = min(
                (host.layer_time, (counts[stage] + 0.5) / host.memory, stage)
                for stage, host in enumerate(order)
                if counts[stage] < room[stage]
            )
            counts[stage] += 1
        return counts

    def _is_allowed(self, hosts: Order) -> bool:
        return not self.needs_draft or any(host.has_draft for host in hosts)

    def _draft_first(self, hosts: list[Candidate]) -> list[Candidate]:
        return sorted(hosts, key=lambda host: not host.has_draft) if self.needs_draft else hosts

    def _score(self, order: Order) -> tuple[float, int]:
        room = [self.layers * order[0].alone] if len(order) == 1 else capacities(order)
        time = self._time(order, room, least_layers(order))
        return time + order[-1].head_time, -sum(h.memory for h in order)

    def _bound(self, chosen: Order) -> tuple[float, int]:
        """A lower bound on the score of any order of these candidates."""
        time = self._time(chosen, [host.as_middle for host in chosen], [1] * len(chosen))
        return time + min(h.head_time for h in chosen), -sum(h.memory for h in chosen)

    def _time(self, hosts: Order, room: list[int], least: list[int]) -> float:
        if not (sum(least) <= self.layers <= sum(room) and all(room)):
            return float("inf")
        time, spare = hop_time([host.node for host in hosts]), self.layers - sum(least)
        time += 2 * sum({host.node: host.delay for host in hosts}.values())
        stages = zip((host.layer_time for host in hosts), room, least, strict=True)
        for layer_time, most, fewest in sorted(stages):
            extra = min(most - fewest, spare)
            time, spare = time + (fewest + extra) * layer_time, spare - extra
        return time

    def _selections(self, hosts: list[Candidate]) -> Iterator[Order]:
        equals = _equal_groups(hosts)
        if prod(len(group) + 1 for group in equals) > EXACT_SELECTIONS:
            yield from self._likely_selections(hosts)
            return
        prefixes = ([group[:n] for n in range(len(group) + 1)] for group in equals)
        for parts in product(*prefixes):
            if self.min_stages <= len(chosen := [*chain(*parts)]) <= self.layers:
                yield chosen

    def _likely_selections(self, hosts: list[Candidate]) -> Iterator[Order]:
        """A heuristic for large fleets: for several rankings, the shortest prefix that holds the
        model."""
        room: Counter[str] = Counter()
        for host in hosts:
            room[host.node] += host.as_middle

        def time_with_hops(host: Candidate) -> float:
            crossing = (NETWORK_HOP - LOCAL_HOP + 2 * host.delay) / min(
                room[host.node], self.layers
            )
            return host.layer_time + LOCAL_HOP / host.as_middle + crossing

        rankings = [hosts, sorted(hosts, key=time_with_hops)]
        largest = sorted(hosts, key=lambda host: -host.as_middle)
        largest_nodes = sorted(largest, key=lambda host: (-room[host.node], host.node))
        speeds = sorted({host.layer_time for host in hosts})
        for floor in {*speeds[:_SPEED_FLOORS], speeds[-1]}:
            for ranking in largest, largest_nodes:
                rankings.append([host for host in ranking if host.layer_time <= floor])
        if any(host.delay for host in hosts):
            rankings += [sorted(ranking, key=lambda host: host.delay) for ranking in rankings]
        # Beside a vision tower, perhaps none of the fastest can be the first stage. A slower one
        # then leads, and is also tried with its fewest layers, so that faster ones take the rest.
        whole: dict[Candidate, Candidate] = {}
        if hosts and not hosts[0].as_first and (first := next(filter(_can_lead, hosts), None)):
            whole[first.within(first.least_first * first.layer_time, self.layers)] = first
            others = [[host for host in ranking if host is not first] for ranking in rankings]
            rankings += [[lead, *ranking] for lead in (first, *whole) for ranking in others]
        drafting = [host for host in hosts if host.has_draft]
        rankings = [drafting + [h for h in ranking if not h.has_draft] for ranking in rankings]
        for leaders in {tuple(ranking[: self.layers]) for ranking in rankings}:
            for order in self._shortest_fit(leaders):
                yield [whole.get(host, host) for host in order]
        if self.min_stages == 1:
            yield from ([host] for host in hosts if host.alone)

    def _shortest_fit(self, ranked: Order) -> Iterator[Order]:
        """The shortest prefix that fits, and variants with its last device swapped for the next
        ones."""
        size = bisect_left(range(len(ranked)), True, key=lambda n: bool(self.any_order(ranked[:n])))
        for filler in ranked[size - 1 : size + 2]:
            if order := self.any_order([*ranked[: size - 1], filler]):
                yield order


def capacities(order: Order) -> list[int]:
    return [order[0].as_first, *(host.as_middle for host in order[1:-1]), order[-1].as_last]


def least_layers(order: Order) -> list[int]:
    return [order[0].least_first, *[1] * (len(order) - 1)]


def hop_time(nodes: Sequence[str]) -> int:
    """The time of all hops between stages on these nodes, if each node's stages are adjacent."""
    crossings = len(set(nodes)) - 1
    return crossings * NETWORK_HOP + (len(nodes) - 1 - crossings) * LOCAL_HOP


def _can_lead(host: Candidate) -> bool:
    return bool(host.as_first)


def _fastest_first(host: Candidate) -> tuple[int, int, str, int]:
    return host.layer_time, -host.memory, host.node, host.slot


def _by_node(hosts: Iterable[Candidate]) -> Iterable[list[Candidate]]:
    nodes = defaultdict(list)
    for host in hosts:
        nodes[host.node].append(host)
    return nodes.values()


def _cheapest_ends(
    hosts: Order, place: Callable[[Candidate], object]
) -> tuple[Candidate, Candidate] | None:
    """Picks the first and last stage that lose the fewest layers to the embedding and the head.

    The two must differ in `place`, which gives a candidate's node or its slot.
    """

    def best_two(room: Callable[[Candidate], int]) -> list[Candidate]:
        ranked = sorted(filter(room, hosts), key=lambda host: host.as_middle - room(host))
        return ranked[:1] + [host for host in ranked if place(host) != place(ranked[0])][:1]

    pairs = product(best_two(lambda host: host.as_first), best_two(lambda host: host.as_last))
    return min(
        ((first, last) for first, last in pairs if place(first) != place(last)),
        key=lambda ends: ends[0].as_middle + ends[1].as_middle - sum(capacities(ends)),
        default=None,
    )


def _orders(chosen: Order) -> Iterator[Order]:
    """Every order worth scoring. Only the ends matter, since the middle costs the same in any
    order."""
    if len(chosen) == 1:
        yield chosen
        return
    one_node = len({host.node for host in chosen}) == 1
    equals = _equal_groups(chosen)
    if len(equals) <= _ENDS:
        ends = [host for group in equals for host in group[: 1 + one_node]]
    else:
        ends = [chosen[0], chosen[-1], *heapq.nsmallest(_ENDS // 2, chosen, _fastest_first)]
        if not any(map(_can_lead, ends)):
            ends.append(max(chosen, key=lambda host: host.as_first))
    for first, last in product(ends, ends):
        if first is not last and (one_node or first.node != last.node):
            yield [first, *(h for h in chosen if h is not first and h is not last), last]


def _canonical(order: Order) -> Order:
    """An equally good order, with each node's stages adjacent and equal devices in slot order."""
    if len(order) == 1:
        return order
    first, last = order[0], order[-1]
    middle = sorted(order[1:-1], key=lambda h: (h.node != first.node, h.node == last.node, h))
    in_turn = {equals[0].traits: iter(sorted(equals)) for equals in _equal_groups(order)}
    return [next(in_turn[host.traits]) for host in (first, *middle, last)]


def _equal_groups(hosts: Order) -> list[list[Candidate]]:
    """Groups of candidates that differ only in their slot."""
    groups = defaultdict(list)
    for host in hosts:
        groups[host.traits].append(host)
    return list(groups.values())
