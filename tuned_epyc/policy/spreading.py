"""Shares CPUs evenly among interrupts: over L3s first, then cores, then siblings."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict

from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.model import Machine

# x86 has 256 vectors a CPU, of which the system keeps about 50.
VECTORS_PER_CPU = 200


class Spreader:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._load = Counter[int]()
        self._own: dict[str, Counter[int]] = defaultdict(Counter)
        self._heaps: dict[CpuSet, list[tuple[int, int, int]]] = {}  # Load, rank and CPU.

    def count(self, device: str, cpu: int) -> None:
        self._load[cpu] += 1
        self._own[device][cpu] += 1

    def take(self, device: str, allowed: CpuSet, count: int) -> list[int]:
        """The least loaded CPUs, none twice before each has one of the device's queues.

        Fewer than count when the CPUs are full.
        """
        if allowed not in self._heaps:
            self._heaps[allowed] = [
                (0, rank, cpu) for rank, cpu in enumerate(self._ranked(allowed))
            ]
        heap, own = self._heaps[allowed], self._own[device]
        taken: list[int] = []
        turn = 0
        while heap and len(taken) < count:
            passed = []
            while heap and len(taken) < count:
                load, rank, cpu = heapq.heappop(heap)
                if load != self._load[cpu]:  # Another set of CPUs has used it since.
                    heapq.heappush(heap, (self._load[cpu], rank, cpu))
                elif load < VECTORS_PER_CPU:
                    if own[cpu] <= turn:
                        self.count(device, cpu)
                        taken.append(cpu)
                    passed.append((self._load[cpu], rank, cpu))
            for entry in passed:
                heapq.heappush(heap, entry)
            turn += 1
        return taken

    def _ranked(self, allowed: CpuSet) -> list[int]:
        ranks = []
        for l3, domain in enumerate(self._machine.domains):
            cores = [
                sorted(core & allowed) for core in domain.cores if not core.isdisjoint(allowed)
            ]
            for core, threads in enumerate(cores):
                ranks += [(thread, core, l3, cpu) for thread, cpu in enumerate(threads)]
        return [cpu for *_, cpu in sorted(ranks)]
