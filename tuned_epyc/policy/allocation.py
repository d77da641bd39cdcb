"""Picks whole cores, packed into few L3 domains or spread over many. Pools and VMs share it."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tuned_epyc.errors import FitError, counted
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Domain, Machine


class _Offer(NamedTuple):
    """This much of one domain is free. size is in the units that were asked for."""

    domain: Domain
    cores: Sequence[CpuSet]
    size: int

    @property
    def is_shared(self) -> bool:
        return len(self.cores) < len(self.domain.cores)


def free_cores(domain: Domain, free: CpuSet) -> list[CpuSet]:
    return [core for core in domain.cores if core <= free]


def _core_offers(machine: Machine, free: CpuSet) -> list[_Offer]:
    available = (
        (domain, free_cores(domain, free))
        for domain in machine.domains
        if not free.isdisjoint(domain.cpus)
    )
    return [_Offer(domain, cores, len(cores)) for domain, cores in available if cores]


def _l3_offers(machine: Machine, free: CpuSet) -> list[_Offer]:
    return [_Offer(domain, domain.cores, 1) for domain in machine.domains if domain.cpus <= free]


def take_cores(machine: Machine, free: CpuSet, count: int) -> list[CpuSet]:
    """Takes count whole cores of the free CPUs, in logical order."""
    chosen = _choose(_core_offers(machine, free), count, "core")
    # One domain gives less than all it has: one that is shared anyway, else the last.
    spare = sum(offer.size for offer in chosen) - count
    last = max(reversed(chosen), key=lambda offer: offer.is_shared)
    return [
        core
        for offer in chosen
        for core in offer.cores[: offer.size - (spare if offer is last else 0)]
    ]


def take_equal_parts(machine: Machine, free: CpuSet, count: int) -> list[CpuSet]:
    """Takes as many cores from each L3, if the fewest L3s or one more allow that."""
    packed = take_cores(machine, free, count)
    offers, taken = _core_offers(machine, free), set(packed)
    parts = [n for offer in offers if (n := len(taken.intersection(offer.cores)))]
    for l3s in (len(parts), len(parts) + 1) if len(set(parts)) > 1 else ():
        each = count // l3s
        roomy = [offer for offer in offers if offer.size >= each]
        if each > 1 and count % l3s == 0 and len(roomy) >= l3s:
            chosen = sorted(roomy, key=lambda offer: offer.is_shared)[:l3s]
            return [core for offer in roomy if offer in chosen for core in offer.cores[:each]]
    return packed


def take_l3s(machine: Machine, free: CpuSet, count: int) -> list[CpuSet]:
    """Takes the cores of count L3 domains that are wholly free."""
    chosen = _choose(_l3_offers(machine, free), count, "L3 domain")
    return [core for offer in chosen for core in offer.cores]


def take_spread(
    machine: Machine, free: CpuSet, count: int, held: CpuSet = NO_CPUS, *, whole_l3s: bool = False
) -> list[CpuSet]:
    """Adds cores or whole L3s to those held, in equal parts of all nodes, then dies, then L3s."""
    offered = _l3_offers(machine, free) if whole_l3s else _core_offers(machine, free)
    _check_enough(offered, count, "L3 domain" if whole_l3s else "core")
    offers = {offer.domain: offer for offer in offered}

    def shares(groups: Sequence[Sequence[Domain]], total: int) -> list[int]:
        room = [sum(offers[d].size for d in group if d in offers) for group in groups]
        has = [sum(len(free_cores(d, held)) for d in group) for group in groups] if held else None
        if has and whole_l3s:
            has = [sum(d.cpus <= held for d in group) for group in groups]
        return deal(total, room, has)

    nodes, taken = _dies_by_node(machine), set[CpuSet]()
    for dies, in_node in zip(nodes, shares([[d for die in n for d in die] for n in nodes], count)):
        for die, in_die in zip(dies, shares(dies, in_node)):
            for domain, in_l3 in zip(die, shares([[domain] for domain in die], in_die)):
                if in_l3:
                    taken.update(domain.cores if whole_l3s else offers[domain].cores[:in_l3])
    return [core for core in machine.cores if core in taken]


def _dies_by_node(machine: Machine) -> list[list[list[Domain]]]:
    """The sockets take turns, so that a few cores reach all of them."""
    sockets: dict[int, dict[int | None, list[list[Domain]]]] = defaultdict(dict)
    for die in zen.dies(machine):
        sockets[die[0].package].setdefault(die[0].node, []).append(die)
    turns = (pair for nodes in sockets.values() for pair in enumerate(nodes.values()))
    return [dies for _, dies in sorted(turns, key=lambda pair: pair[0])]


def deal(
    count: int,
    room: Sequence[int],
    held: Sequence[int] | None = None,
    weights: Sequence[int] | None = None,
) -> list[int]:
    """Hands out count, one at a time, to whichever has least for its weight and still has room."""
    held, weights = held or [0] * len(room), weights or [1] * len(room)
    shares = [0] * len(room)
    queue = sorted(((held[n] + 1) / weights[n], n) for n in range(len(room)) if room[n])
    for _ in range(count):
        _, n = heapq.heappop(queue)
        shares[n] += 1
        if shares[n] < room[n]:
            heapq.heappush(queue, ((held[n] + shares[n] + 1) / weights[n], n))
    return shares


def _check_enough(offers: list[_Offer], count: int, unit: str) -> None:
    have = sum(offer.size for offer in offers)
    if have < count:
        cpus = pack(union(core for offer in offers for core in offer.cores))
        where = f" (CPUs {cpus})" if cpus else f"; only whole {unit}s count"
        raise FitError(f"asked for {counted(count, unit)}, with {have} free{where}")


def _choose(offers: list[_Offer], count: int, unit: str) -> list[_Offer]:
    _check_enough(offers, count, unit)
    # The search sees only L3s and nodes. Narrower searches find the ties that share no L3, and
    # those that stay in one socket.
    by_package = defaultdict(list)
    for offer in offers:
        by_package[offer.domain.package].append(offer)
    scopes = [offers, *by_package.values()]
    scopes += [[offer for offer in scope if not offer.is_shared] for scope in scopes]
    large_enough = (scope for scope in scopes if sum(offer.size for offer in scope) >= count)
    return min((_search(scope, count) for scope in large_enough), key=_cost)


def _cost(chosen: list[_Offer]) -> tuple[int, int, int, int, list[int]]:
    return (
        len(chosen),
        len({offer.domain.node for offer in chosen}),
        sum(offer.is_shared for offer in chosen),
        len({offer.domain.package for offer in chosen}),
        sorted(min(offer.cores[0]) for offer in chosen),
    )


def _best_totals(offers: Iterable[_Offer]) -> list[int]:
    """Item n is the most that n of the offers give."""
    return [0, *accumulate(sorted((offer.size for offer in offers), reverse=True))]


def _search(offers: list[_Offer], count: int) -> list[_Offer]:
    l3s = next(n for n, total in enumerate(_best_totals(offers)) if total >= count)
    nodes = _fewest_nodes(offers, count, l3s)
    rest = [offer for offer in offers if offer.domain.node in nodes]
    # Take each domain in order, unless the others could then not make up the count.
    sizes = sorted((offer.size for offer in rest), reverse=True)
    chosen: list[_Offer] = []
    for offer in rest:
        sizes.remove(offer.size)
        if offer.size + sum(sizes[: l3s - len(chosen) - 1]) >= count:
            chosen.append(offer)
            count -= offer.size
            if count <= 0:
                break
    return chosen


def _fewest_nodes(offers: list[_Offer], count: int, l3s: int) -> tuple[int | None, ...]:
    """A knapsack over nodes: the fewest in which that many L3s reach the count."""
    by_node = defaultdict(list)
    for offer in offers:
        by_node[offer.domain.node].append(offer)
    # By L3s used, then by nodes used: the most that they give, and which nodes.
    best: dict[int, dict[int, tuple[int, tuple[int | None, ...]]]] = {0: {0: (0, ())}}
    for node, own in by_node.items():
        gains = _best_totals(own)
        for used in sorted(best, reverse=True):
            for total, nodes in list(best[used].values()):
                for more in range(1, min(len(own), l3s - used) + 1):
                    reached = min(count, total + gains[more])
                    rivals = best.setdefault(used + more, {})
                    if all(
                        reached > rival for n, (rival, _) in rivals.items() if n <= len(nodes) + 1
                    ):
                        rivals[len(nodes) + 1] = reached, (*nodes, node)
    return min((nodes for total, nodes in best[l3s].values() if total == count), key=len)
