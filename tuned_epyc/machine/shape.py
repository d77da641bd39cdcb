"""A shape is what must be alike for a list of CPUs to mean the same after a boot."""

from __future__ import annotations

from typing import NamedTuple

from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, union
from tuned_epyc.machine.model import Machine


class Shape(NamedTuple):
    present: CpuSet  # Online or not.
    levels: tuple[tuple[CpuSet, ...], ...]  # The online CPUs of each socket, node, L3 and core.

    @classmethod
    def of(cls, machine: Machine, present: CpuSet) -> Shape:
        nodes = tuple(node.cpus for node in machine.nodes)
        return cls(present, (machine.packages, nodes, machine.l3s, machine.cores))

    def is_like(self, other: Shape) -> bool:
        """CPUs that are offline in either tell nothing."""
        common = union(self.levels[-1]) & union(other.levels[-1])
        return self.present == other.present and self._within(common) == other._within(common)

    def _within(self, cpus: CpuSet) -> list[set[CpuSet]]:
        return [{group & cpus for group in level} - {NO_CPUS} for level in self.levels]
