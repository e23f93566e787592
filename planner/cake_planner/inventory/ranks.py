"""Groups a node's equal GPUs into the stages of `placement.tensorParallel`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device, SkipCause, Unusable
from cake_planner.inventory.gpus import holder_names, slots_of
from cake_planner.inventory.occupancy import GpuReservation
from cake_planner.inventory.resource_slices import cards_of, is_claimed, joined


def rank_groups(
    gpus: Sequence[Device],
    ranks: int,
    in_use: Callable[[Device], bool] = lambda device: False,
    planned: Collection[str] = (),
) -> list[Device]:
    """One device for every `ranks` equal whole GPUs of a node. GPUs that are left over stay idle.

    `planned` has the resources of the running stages, whose cards stay together under DRA.
    """
    equals = defaultdict(list)
    for gpu in gpus:
        if not gpu.share:
            pool = "" if is_claimed(gpu.resource) else gpu.resource
            equals[gpu.node, pool, gpu.product, gpu.memory_bytes].append(gpu)
    groups: list[Device] = []
    for (_, pool, *_), cards in equals.items():
        if pool or not cards[0].resource:  # The kubelet picks the cards, so any will do.
            groups += sorted(cards, key=lambda gpu: not in_use(gpu))[: len(cards) // ranks]
        else:
            groups += _claimed_groups(cards, ranks, planned)
    return [group.with_ranks(ranks) for group in groups]


def too_few(gpus: Sequence[Device], ranks: int, holders: list[GpuReservation]) -> CakeError:
    """Why these free GPUs of one node form no group."""
    needs = f"placement.tensorParallel needs {ranks} equal whole GPUs, but"
    if not (whole := [gpu for gpu in gpus if not gpu.share]):
        return CakeError(f"{needs} it has {gpus[0].share}")
    if len(whole) >= ranks:
        return CakeError(f"{needs} its {len(whole)} free ones differ")
    if holders:
        held = f"{holder_names(holders)} holds the rest"
        return Unusable(f"{needs} it has {len(whole)} free, and {held}", SkipCause.HELD)
    return CakeError(f"{needs} it has {len(whole)}")


def _claimed_groups(cards: list[Device], ranks: int, planned: Collection[str]) -> Iterator[Device]:
    free, groups = dict.fromkeys(card.resource for card in cards), []
    for group in map(cards_of, sorted(planned)):
        if len(group) == ranks and free.keys() >= set(group):
            groups.append(group)
            free = {resource: None for resource in free if resource not in group}
    rest = list(free)
    groups += [rest[first : first + ranks] for first in range(0, len(rest) - ranks + 1, ranks)]
    for resource in map(joined, groups):
        yield replace(cards[0], resource=resource, slot=slots_of(resource)[0])
