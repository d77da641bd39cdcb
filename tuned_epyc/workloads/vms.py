"""Places VMs on whole cores, in the fewest nodes and L3 domains that hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuned_epyc.errors import FitError, counted
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine, index_by_cpu
from tuned_epyc.policy import allocation, hugepages
from tuned_epyc.policy.plan import Layout
from tuned_epyc.policy.values import format_size

ORDINARY = 0  # The page size that stands for memory without hugepages.
_ORDINARY_UNIT = 2 << 20
_UNKNOWN_MEMORY = 1 << 60

# Bytes, by node and page size.
Memory = Mapping[tuple[int, int], int]


@dataclass(frozen=True)
class Claim:
    """What a domain that libvirt has already takes. Node -1 is any node."""

    name: str
    cpus: CpuSet = NO_CPUS
    memory: Memory = field(default_factory=dict)
    is_running: bool = False
    slice: str = "machine.slice"


class Cell(NamedTuple):
    node: int
    cpus: tuple[int, ...]  # The host CPU of each vCPU.
    memory: int


@dataclass(frozen=True)
class Placement:
    cells: tuple[Cell, ...]
    threads: int
    page_size: int
    emulator: CpuSet
    slice: str | None

    @property
    def cpus(self) -> list[int]:
        return [cpu for cell in self.cells for cpu in cell.cpus]

    @property
    def memory(self) -> int:
        return sum(cell.memory for cell in self.cells)


def spare_memory(
    machine: Machine, reserved: Memory, unused: Memory | None, claims: Sequence[Claim]
) -> dict[tuple[int, int], int]:
    """reserved is the hugepage pools, and unused what no process holds of them, where known."""
    totals = dict(reserved)
    for node in machine.nodes:
        memory = _UNKNOWN_MEMORY if node.memory is None else node.memory
        pools = sum(amount for (owner, _), amount in reserved.items() if owner == node.id)
        totals[node.id, ORDINARY] = max(0, memory - pools - hugepages.kept_free(memory))
    spare = _less(totals, claims)
    for pool, amount in _less(unused or {}, [c for c in claims if not c.is_running]).items():
        spare[pool] = min(spare.get(pool, 0), amount)
    return spare


def _less(memory: Memory, claims: Sequence[Claim]) -> dict[tuple[int, int], int]:
    left = dict(memory)
    taken = (item for claim in claims for item in claim.memory.items())
    for (node, size), amount in sorted(taken, reverse=True):
        pools = [pool for pool in left if pool[1] == size and node in (pool[0], -1)]
        for pool, share in zip(pools, _even_shares(amount, [left[pool] for pool in pools])):
            left[pool] -= share
    return left


def _even_shares(amount: int, limits: Sequence[int]) -> list[int]:
    """As equal as the limits allow."""
    shares = [0] * len(limits)
    for done, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[index] = min(limits[index], amount // (len(limits) - done))
        amount -= shares[index]
    return shares


class Placer:
    """Places one VM after another."""

    def __init__(self, machine: Machine, layout: Layout, free: CpuSet, spare: Memory) -> None:
        self._machine, self._layout = machine, layout
        self._threads = max(map(len, machine.cores))
        self._l3_of = index_by_cpu(domain.cpus for domain in machine.domains)
        # A core with a sibling offline cannot back a guest's core.
        whole = (core for core in machine.cores if core <= free and len(core) == self._threads)
        self._free = union(whole)
        self._spare = Counter(spare)

    def place(self, vcpus: int, memory: int, page_sizes: Sequence[int]) -> Placement:
        """Uses the first of page_sizes that fits."""
        # An odd vCPU would have no sibling, so such a guest gets a core for each.
        threads = self._threads if vcpus % self._threads == 0 else 1
        count = vcpus // threads
        for size in page_sizes:
            if (not size or memory % size == 0) and (nodes := self._nodes(count, memory, size)):
                return self._take(self._cores(nodes, count), threads, memory, size)
        raise FitError(
            f"{vcpus} vCPUs ({counted(count, 'core')}) with {format_size(memory)} do not fit. "
            f"Free: {'; '.join(self._describe_free(page_sizes))}"
        )

    def _free_on(self, node: int) -> CpuSet:
        return self._free & self._machine.node_by_id[node].cpus

    def _nodes(self, count: int, memory: int, size: int) -> list[int]:
        machine = self._machine
        cores = {node.id: len(self._free_on(node.id)) // self._threads for node in machine.nodes}
        room = {node: self._spare[node, size] // (size or 1) * (size or 1) for node in cores}
        usable = [node for node in cores if cores[node] and room[node] >= (size or _ORDINARY_UNIT)]
        if single := [node for node in usable if cores[node] >= count and room[node] >= memory]:
            free = union(map(self._free_on, single))
            best = {
                machine.node_of[min(core)] for core in allocation.take_cores(machine, free, count)
            }
            return [*best] if len(best) == 1 else single[:1]
        orders = [
            *(sorted(usable, key=machine.node_by_id[start].distance) for start in usable),
            sorted(usable, key=lambda node: -cores[node]),
            sorted(usable, key=lambda node: -room[node]),
        ]
        for span in range(2, min(len(usable), count, memory // (size or _ORDINARY_UNIT)) + 1):
            fitting = [
                nodes
                for nodes in (sorted(order[:span]) for order in orders)
                if sum(cores[n] for n in nodes) >= count and sum(room[n] for n in nodes) >= memory
            ]
            if fitting:
                return min(fitting, key=self._spread)
        return []

    def _spread(self, nodes: list[int]) -> int:
        return sum(self._machine.node_by_id[a].distance(b) for a in nodes for b in nodes)

    def _cores(self, nodes: list[int], count: int) -> dict[int, list[CpuSet]]:
        """Equal cells, unless unequal ones need fewer L3s."""
        machine, free = self._machine, [self._free_on(node) for node in nodes]
        shares = _even_shares(count, [len(cpus) // self._threads for cpus in free])
        even = {n: allocation.take_cores(machine, f, s) for n, f, s in zip(nodes, free, shares)}
        if len(nodes) == 1:
            return even
        packed: dict[int, list[CpuSet]] = {node: [] for node in nodes}
        for core in allocation.take_cores(machine, union(free), count):
            packed[machine.node_of[min(core)]].append(core)
        return min([even, packed] if all(packed.values()) else [even], key=self._l3_count)

    def _l3_count(self, cores: Mapping[int, list[CpuSet]]) -> int:
        return len({self._l3_of[min(core)] for own in cores.values() for core in own})

    def _take(
        self, cores: dict[int, list[CpuSet]], threads: int, memory: int, size: int
    ) -> Placement:
        unit = size or _ORDINARY_UNIT
        shares = _even_shares(memory // unit, [self._spare[node, size] // unit for node in cores])
        amounts = [share * unit for share in shares]
        amounts[0] += memory - sum(amounts)
        cells = tuple(
            Cell(node, tuple(cpu for core in own for cpu in sorted(core)[:threads]), amount)
            for (node, own), amount in zip(cores.items(), amounts)
        )
        taken = union(core for own in cores.values() for core in own)
        unit_name = self._layout.slice_for(taken)
        self._free -= taken
        self._spare.subtract({(cell.node, size): cell.memory for cell in cells})
        local = union(self._machine.node_by_id[node].cpus for node in cores)
        housekeeping = self._layout.housekeeping & self._machine.cpus
        # A process in a pool's slice cannot reach housekeeping.
        emulator = taken if unit_name else housekeeping & local or housekeeping
        return Placement(cells, threads, size, emulator, unit_name)

    def _describe_free(self, page_sizes: Sequence[int]) -> Iterator[str]:
        for node in (node.id for node in self._machine.nodes if node.cpus):
            cpus = self._free_on(node)
            parts = [
                counted(len(cpus) // self._threads, "core") + (f" ({pack(cpus)})" if cpus else "")
            ]
            for size in page_sizes:
                kind = f" in {format_size(size)} pages" if size else ""
                if self._spare[node, size] < _UNKNOWN_MEMORY // 2:
                    parts.append(format_size(max(0, self._spare[node, size])) + kind)
            yield f"node {node}: {', '.join(parts)}"
