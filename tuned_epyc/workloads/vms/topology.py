"""Works out the sockets, dies and cores that show a guest where its vCPUs really are."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from tuned_epyc.machine.model import Machine, index_by_cpu
from tuned_epyc.workloads.vms.model import Placement

# A higher APIC id needs x2APIC, which needs interrupt remapping.
_HIGHEST_PLAIN_APIC_ID = 254


class Topology(NamedTuple):
    sockets: int
    dies: int  # QEMU gives each die an L3.
    cores: int
    threads: int

    @property
    def needs_x2apic(self) -> bool:
        """Each level takes whole bits of an APIC id, so the ids run ahead of the vCPU count."""
        highest = 0
        for count in self:
            highest = (highest << (count - 1).bit_length()) + count - 1
        return highest > _HIGHEST_PLAIN_APIC_ID

    def without_dies(self) -> Topology:
        return self._replace(dies=1, cores=self.dies * self.cores)


def of(placement: Placement, machine: Machine) -> Topology:
    """Dies are all alike, so unequal parts of L3s become several dies of a common size."""
    cpus = placement.cpus[:: placement.threads]
    cell_of = {cpu: index for index, cell in enumerate(placement.cells) for cpu in cell.cpus}
    l3_of = index_by_cpu(domain.cpus for domain in machine.domains)
    per_socket = _runs(machine.domains[l3_of[cpu]].package for cpu in cpus)
    sockets = len(per_socket) if len(set(per_socket)) == 1 else 1
    if sockets > len(machine.packages):  # Its cells take turns among the vCPUs.
        sockets = 1
    in_socket, shares_no_l3 = len(cpus) // sockets, len({l3_of[c] for c in cpus}) == len(cpus)
    for parts in (_runs((cell_of[c], l3_of[c]) for c in cpus), _runs(cell_of[c] for c in cpus)):
        # An L3 for each core would be as false as one for all.
        if (cores := math.gcd(in_socket, *parts)) > 1 or shares_no_l3:
            return Topology(sockets, in_socket // cores, cores, placement.threads)
    return Topology(sockets, 1, in_socket, placement.threads)


def hides_l3s(topology: Topology, placement: Placement, machine: Machine) -> bool:
    l3_of, cpus = index_by_cpu(domain.cpus for domain in machine.domains), placement.cpus
    step = topology.cores * topology.threads
    return any(len({l3_of[c] for c in cpus[n : n + step]}) > 1 for n in range(0, len(cpus), step))


def _runs(keys: Iterable[object]) -> list[int]:
    return [len(list(run)) for _, run in groupby(keys)]
