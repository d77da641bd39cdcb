"""Places VMs on whole cores: beside their devices, in the fewest nodes and L3 domains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tuned_epyc.errors import FitError, counted
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine, index_by_cpu
from tuned_epyc.policy import allocation
from tuned_epyc.policy.plan import Layout
from tuned_epyc.policy.values import format_size
from tuned_epyc.workloads.vms import shortfalls, slices, spare_memory
from tuned_epyc.workloads.vms.model import (
    ORDINARY,
    Bank,
    Cell,
    Demand,
    GuestCell,
    Memory,
    Placement,
)

# A guest's cell, the host node that it gets, and its cores there.
_Seat = tuple[GuestCell, int, Sequence[CpuSet]]


class Room(NamedTuple):
    """This is what a host has left for VMs."""

    machine: Machine
    layout: Layout
    free: CpuSet
    spare: Memory
    # These are for the memory whose domain leaves its page size open. The first that fits counts.
    page_sizes: Sequence[int] = (ORDINARY,)
    other_vcpus: CpuSet = NO_CPUS
    pooled_slices: Mapping[str, CpuSet] = {}  # These top-level slices have only a pool's CPUs.


class Placer:
    def __init__(self, room: Room) -> None:
        machine, self._layout, free, spare, self._page_sizes, _, self._pooled_slices = room
        self._machine = machine
        self._threads = max(map(len, machine.cores))
        self._l3_of = index_by_cpu(domain.cpus for domain in machine.domains)
        self._core_of = {cpu: core for core in machine.cores for cpu in core}
        # In a pool with threads.NAME=1, a vCPU gets a core and leaves its sibling idle.
        unused = self._layout.unused_cpus
        halved = union(core for core in machine.cores if core & unused) if unused else NO_CPUS
        self._is_halved = NO_CPUS < free - unused <= halved
        free = free | unused if self._is_halved else free - unused
        # A core with a sibling offline cannot back a guest's core.
        whole = (core for core in machine.cores if core <= free and len(core) == self._threads)
        self._free = union(whole)
        self._spare = Counter(spare)

    def keep(self, demand: Demand) -> Placement | None:
        present = self._present(demand)
        return present and self._take(present)

    def improve(self, demand: Demand, present: Placement | None, awaited: CpuSet) -> Placement:
        """awaited has the nodes where VMs that are still to come have their devices."""
        if present:
            self._free |= present.cores
            self._spare.update(present.pages)
        choices = [
            best for size in self._sizes(demand) if (best := self._best(demand, size, awaited))
        ]
        fresh = min(choices, key=lambda choice: self._merit(demand, choice)[0], default=None)
        if present and (not fresh or self._merit(demand, present) <= self._merit(demand, fresh)):
            return self._take(present)
        if not fresh:
            raise FitError(self._why_not(demand)).about(demand.name)
        return self._take(fresh)

    def _take(self, placement: Placement) -> Placement:
        self._free -= placement.cores
        self._spare.subtract(placement.pages)
        return placement

    def _sizes(self, demand: Demand) -> list[int]:
        """Memory that names its page size is not given another."""
        unset = [bank.amount for bank in demand.banks if bank.page_size is None]
        if not unset:
            return [ORDINARY]
        return [size for size in self._page_sizes if not any(n % (size or 1) for n in unset)]

    def _threads_of(self, demand: Demand) -> int:
        """A vCPU without a sibling in its own cell makes the guest get a core for each vCPU."""
        threads = self._threads
        cores = (Counter(vcpu // threads for vcpu in cell.vcpus) for cell in demand.cells)
        has_siblings = all(set(sizes.values()) <= {threads} for sizes in cores)
        return threads if has_siblings and not self._is_halved else 1

    def _merit(self, demand: Demand, placement: Placement) -> tuple[int, int, float]:
        """Lower is better. Equal parts are worth one more L3, since a guest can be shown them."""
        far = shortfalls.far_devices(demand, placement)
        parts = Counter(self._l3_of[cpu] for cpu in placement.cpus)
        if demand.is_spread:
            return far, -len(placement.nodes), -len(parts) - 1 / (1 + max(parts.values()))
        return far, len(placement.nodes), len(parts) + 1.5 * (len(set(parts.values())) > 1)

    def _best(self, demand: Demand, size: int, awaited: CpuSet) -> Placement | None:
        def rank(placement: Placement) -> tuple[object, ...]:
            nodes = [self._machine.node_by_id[node] for node in placement.nodes]
            l3s = (self._machine.domains[n] for n in {self._l3_of[cpu] for cpu in placement.cpus})
            return (
                self._merit(demand, placement)[:2],
                len(placement.nodes & awaited),  # A later VM has its device there.
                sum(a.distance(b.id) for a in nodes for b in nodes),
                self._merit(demand, placement),
                sum(not l3.cpus <= self._free for l3 in l3s),
                min(placement.cpus),
            )

        whole = [self._seat_cells(demand, size, node.id) for node in self._machine.nodes]
        if demand.is_spread:
            whole += self._splits(demand, size)
        else:
            whole += [self._packed(seats) for seats in whole if len(seats) > 1]
        for seatings in (whole, self._splits(demand, size)):
            found = (self._complete(demand, seats, size) for seats in seatings if seats)
            if best := min(filter(None, found), key=rank, default=None):
                return best
        return None

    def _seat_cells(self, demand: Demand, size: int, home: int) -> list[_Seat]:
        """Each cell goes to the node of its devices, or as near to home as it fits."""
        machine, threads = self._machine, self._threads_of(demand)
        free, spare, seats = self._free, self._spare.copy(), dict[int, _Seat]()
        nearest = sorted(machine.node_by_id, key=machine.node_by_id[home].distance)
        cells = sorted(enumerate(demand.cells), key=lambda pair: -len(pair[1].vcpus))
        for index, cell in cells:
            count, pages = len(cell.vcpus) // threads, _by_size(cell.banks, size)
            if demand.is_spread:
                nearest.sort(key=[node for _, node, _ in seats.values()].count)
            for node in (*cell.device_nodes, *nearest) if len(cells) > 1 else [home]:
                local = free & machine.node_by_id[node].cpus
                has_memory = all(spare[node, own] >= amount for own, amount in pages.items())
                if len(local) >= count * self._threads and has_memory:
                    break
            else:
                return []
            take = allocation.take_spread if demand.is_spread else allocation.take_equal_parts
            cores = take(machine, local, count) if count else []
            free -= union(cores)
            spare.subtract({(node, own): amount for own, amount in pages.items()})
            seats[index] = cell, node, cores
        return [seats[index] for index in sorted(seats)]

    def _packed(self, seats: Sequence[_Seat]) -> list[_Seat]:
        """Cells that share a node may need fewer L3s when they get their cores together."""
        machine, counts = self._machine, Counter(node for _, node, own in seats for _ in own)
        cores = {
            node: iter(allocation.take_equal_parts(machine, self._free & own.cpus, counts[node]))
            for node, own in machine.node_by_id.items()
            if counts[node]
        }
        return [(cell, node, [next(cores[node]) for _ in own]) for cell, node, own in seats]

    def _splits(self, demand: Demand, size: int) -> Iterator[list[_Seat]]:
        """Divides a VM that no node holds into a cell for each of the fewest nodes that do."""
        if not demand.may_split:
            return
        machine, [bank] = self._machine, demand.banks
        size = size if bank.page_size is None else bank.page_size
        unit, count = size or demand.unit, demand.vcpus // self._threads_of(demand)
        cores = {node.id: len(self._free & node.cpus) // self._threads for node in machine.nodes}
        room = {node: self._spare[node, size] // unit for node in cores}
        usable = [node for node in cores if cores[node] and room[node] > 0]
        orders = [
            *(sorted(usable, key=machine.node_by_id[start].distance) for start in usable),
            sorted(usable, key=lambda node: -cores[node]),
            sorted(usable, key=lambda node: -room[node]),
            sorted(usable, key=lambda node: node not in demand.device_nodes),
        ]
        spans = range(2, min(len(usable), count, bank.amount // unit) + 1)
        for span in reversed(spans) if demand.is_spread else spans:
            fitting = [
                nodes
                for nodes in dict.fromkeys(tuple(sorted(order[:span])) for order in orders)
                if sum(cores[n] for n in nodes) >= count
                and sum(room[n] for n in nodes) * unit >= bank.amount
            ]
            for ascending in fitting:
                # An expander bus goes on naming the first cell.
                nodes = sorted(ascending, key=lambda n: n not in demand.cells[0].device_nodes)
                shares = spare_memory.even_shares(bank.amount // unit, [room[n] for n in nodes])
                amounts = [share * unit for share in shares]
                roomiest = max(range(span), key=lambda at: room[nodes[at]] - shares[at])
                amounts[roomiest] += bank.amount - sum(amounts)
                for taken in self._core_splits(nodes, count, demand.is_spread):
                    yield list(_new_cells(bank, amounts, taken, self._threads_of(demand)))
            if fitting:
                return

    def _core_splits(
        self, nodes: Sequence[int], count: int, is_spread: bool
    ) -> Iterator[dict[int, list[CpuSet]]]:
        """The cells are equal, or as unequal as the fewest L3s make them."""
        machine = self._machine
        free = [self._free & machine.node_by_id[node].cpus for node in nodes]
        even = spare_memory.even_shares(count, [len(cpus) // self._threads for cpus in free])
        if is_spread:
            yield {n: allocation.take_spread(machine, f, k) for n, f, k in zip(nodes, free, even)}
            return
        packed = allocation.take_cores(machine, union(free), count)
        for shares in (even, [sum(core <= cpus for core in packed) for cpus in free]):
            if all(shares):
                parts = zip(nodes, free, shares)
                yield {node: allocation.take_equal_parts(machine, f, n) for node, f, n in parts}

    def _present(self, demand: Demand) -> Placement | None:
        """Gives the placement that the domain has, if it is one that we could have made."""
        pins, threads = demand.pins, self._threads_of(demand)
        cores = [self._core_of.get(cpu, NO_CPUS) for cpu in pins[::threads]]
        in_order = [cpu for core in cores for cpu in sorted(core)[:threads]]
        if not pins or in_order != [*pins] or len(set(cores)) < len(cores):
            return None
        seats: list[_Seat] = []
        for cell in demand.cells:
            own = [self._core_of[pins[vcpu]] for vcpu in cell.vcpus[::threads]]
            homes = cell.banks[0].nodes or {
                n.id for n in self._machine.nodes if n.cpus & union(own)
            }
            node = self._machine.node_by_id.get(min(homes, default=-1))
            if not node or len(homes) > 1 or not union(own) <= self._free & node.cpus:
                return None
            seats.append((cell, node.id, own))
        for size in self._sizes(demand):
            found = self._complete(demand, seats, size)
            if found and all(self._spare[pool] >= amount for pool, amount in found.pages.items()):
                return found
        return None

    def _complete(self, demand: Demand, seats: Sequence[_Seat], size: int) -> Placement | None:
        """Adds where the emulator and the I/O threads run."""
        threads, pages, cells = self._threads_of(demand), Counter[tuple[int, int]](), []
        for cell, node, cores in seats:
            cpus = tuple(cpu for core in cores for cpu in sorted(core)[:threads])
            cells.append(Cell(node, cell.vcpus, cpus, sum(bank.amount for bank in cell.banks)))
            pages.update({(node, own): n for own, n in _by_size(cell.banks, size).items()})
        taken = union(core for _, _, cores in seats for core in cores)
        local = union(self._machine.node_by_id[cell.node].cpus for cell in cells)
        housekeeping = self._layout.housekeeping & self._machine.cpus
        unit = self._slice_for(demand, taken)
        if not unit:
            others = housekeeping - taken if demand.is_realtime else housekeeping
            emulator = others & local or others or housekeeping
        elif not demand.is_realtime:  # A process in a pool's slice cannot reach housekeeping.
            emulator = taken
        elif emulator := self._emulator_core(demand, taken, local):
            taken |= emulator
            unit = self._slice_for(demand, taken)
        else:
            return None
        emulator -= self._layout.unused_cpus
        return Placement(tuple(cells), threads, size, emulator, unit, taken, dict(pages))

    def _slice_for(self, demand: Demand, cores: CpuSet) -> str | None:
        try:
            return slices.needed(demand, cores, self._layout, self._pooled_slices)
        except FitError as error:
            raise error.about(demand.name) from None

    def _emulator_core(self, demand: Demand, taken: CpuSet, local: CpuSet) -> CpuSet:
        """A real-time vCPU that spins would starve any thread on its CPU."""
        free, l3s = self._free - taken - self._layout.housekeeping, {self._l3_of[c] for c in taken}
        return min(
            (core for core in self._machine.cores if core <= free),
            key=lambda c: (not c & demand.emulator, not c <= local, self._l3_of[min(c)] not in l3s),
            default=NO_CPUS,
        )

    def _why_not(self, demand: Demand) -> str:
        count = demand.vcpus // self._threads_of(demand)
        asked = f"{demand.vcpus} vCPUs ({counted(count, 'core')}) with {format_size(demand.memory)}"
        if demand.is_realtime and (
            self._layout.isolation == "confine" or demand.home_slice in self._pooled_slices
        ):
            asked += ", and a core for the emulator,"
        cells = "" if demand.may_split else ", and each <cell> of it must fit in one node"
        sizes = {own for size in self._sizes(demand) for own in _by_size(demand.banks, size)}
        free = "; ".join(self._describe_free(sorted(sizes, reverse=True)))
        return f"{asked} do not fit{cells}. Free: {free}"

    def _describe_free(self, page_sizes: Sequence[int]) -> Iterator[str]:
        for node in (node for node in self._machine.nodes if node.cpus):
            cpus = self._free & node.cpus
            listed = f" ({pack(cpus)})" if cpus else ""
            parts = [counted(len(cpus) // self._threads, "core") + listed]
            for size in page_sizes:
                kind = f" in {format_size(size)} pages" if size else ""
                if self._spare[node.id, size] < spare_memory.UNKNOWN // 2:
                    parts.append(format_size(max(0, self._spare[node.id, size])) + kind)
            yield f"node {node.id}: {', '.join(parts)}"


def _by_size(banks: Iterable[Bank], open_size: int) -> Counter[int]:
    amounts = Counter[int]()
    for bank in banks:
        amounts[open_size if bank.page_size is None else bank.page_size] += bank.amount
    return amounts


def _new_cells(
    bank: Bank, amounts: Sequence[int], cores: Mapping[int, list[CpuSet]], threads: int
) -> Iterator[_Seat]:
    first = 0
    for amount, (node, own) in zip(amounts, cores.items()):
        vcpus = tuple(range(first, first := first + threads * len(own)))
        yield GuestCell(vcpus, (bank._replace(amount=amount),)), node, own
