"""Chooses the trials that show a machine's memory bandwidth, and judges their results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tuned_epyc.errors import FitError
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import CpuSet, union
from tuned_epyc.machine.model import Machine, index_by_cpu
from tuned_epyc.observe.measure.copying import Worker
from tuned_epyc.policy import allocation
from tuned_epyc.policy.values import format_size

SLOW_BELOW = 0.85  # Of the fastest node. One channel less of six leaves 0.83.
_SHARE_OF_FREE = 4
_TIMES_THE_L3 = 4  # STREAM's rule, so that a cache cannot serve the copy.
_USUAL_SIZE, _LEAST_SIZE = 128 << 20, 2 << 20


class Trial(NamedTuple):
    kind: str  # core, l3, node, packed or spread.
    cpus: CpuSet  # One of each core.
    node: int | None = None  # The CPUs are there.
    memory: int | None = None  # Without it, each CPU uses its own node's.


def trials(machine: Machine, usable: CpuSet, nodes: CpuSet, cores: int | None) -> list[Trial]:
    whole = union(core for core in machine.cores if core & usable)

    def threads(chosen: Sequence[CpuSet]) -> CpuSet:
        return frozenset(min(core & usable) for core in chosen)

    l3 = max((allocation.free_cores(domain, whole) for domain in machine.domains), key=len)
    found = [Trial("core", threads(l3[:1])), Trial("l3", threads(l3))]
    for node, own in _equal_parts_of_nodes(machine, whole).items():
        found += [Trial("node", threads(own), node, memory) for memory in sorted(nodes)]
    count = min(cores or len(l3), sum(core <= whole for core in machine.cores))
    found.append(Trial("packed", threads(allocation.take_cores(machine, whole, count))))
    found.append(Trial("spread", threads(allocation.take_spread(machine, whole, count))))
    return found


def _equal_parts_of_nodes(machine: Machine, usable: CpuSet) -> dict[int | None, list[CpuSet]]:
    """Each gets as many dies and cores, or housekeeping would make its node look slow."""
    by_node: dict[int | None, list[list[CpuSet]]] = {}
    for die in zen.dies(machine):
        if cores := [core for domain in die for core in allocation.free_cores(domain, usable)]:
            by_node.setdefault(die[0].node, []).append(cores)
    largest = {node: sorted(dies, key=len, reverse=True) for node, dies in by_node.items()}
    sizes = [min(map(len, alike)) for alike in zip(*largest.values())]
    return {
        node: [c for die, n in zip(dies, sizes) for c in die[:n]] for node, dies in largest.items()
    }


def workers(machine: Machine, trial: Trial, l3_size: int, free: Mapping[int, int]) -> list[Worker]:
    """free has the bytes that each node which may be used can spare."""
    l3_of = index_by_cpu(domain.cpus for domain in machine.domains)
    sharing = Counter(l3_of[cpu] for cpu in trial.cpus)
    with_memory = [machine.node_by_id[node] for node in free]
    homes = {}
    for cpu in trial.cpus:
        nearest = machine.nearest(machine.node_of.get(cpu, min(free)), with_memory)
        homes[cpu] = nearest.id if nearest and trial.memory is None else trial.memory or 0
    users, found = Counter(homes.values()), []
    for cpu, node in sorted(homes.items()):
        needed = max(_LEAST_SIZE, _TIMES_THE_L3 * l3_size // sharing[l3_of[cpu]])
        room = free[node] // _SHARE_OF_FREE // users[node] // 2
        if room < needed:
            lacking = format_size(needed * 2 * users[node] * _SHARE_OF_FREE)
            raise FitError(
                f"node {node} has {format_size(free[node])} free, and this needs {lacking}; "
                "free some memory, or choose fewer --cpus"
            )
        found.append(Worker(cpu, node, min(room, max(needed, _USUAL_SIZE))))
    return found


def slow_nodes(results: Mapping[Trial, float]) -> Iterator[tuple[int, float]]:
    """Gives each with its share of the fastest node's bandwidth."""
    own = {
        t.memory: rate for t, rate in results.items() if t.memory is not None and t.node == t.memory
    }
    for node, rate in own.items():
        if rate < SLOW_BELOW * max(own.values()):
            yield node, rate / max(own.values())
