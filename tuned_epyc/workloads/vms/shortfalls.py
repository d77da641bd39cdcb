"""Says where a placement is worse than the VM could have had on an empty host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from tuned_epyc.errors import counted
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.plan import Layout
from tuned_epyc.workloads.vms.model import LIBVIRT_SLICE, Demand, Placement
from tuned_epyc.workloads.vms.spare_memory import UNKNOWN


def far_devices(demand: Demand, placement: Placement) -> int:
    far = sum(node not in placement.nodes for node in demand.device_nodes)
    return far + len(_cells_far_from_devices(demand, placement))


def _cells_far_from_devices(demand: Demand, placement: Placement) -> list[int]:
    cells = enumerate(zip(demand.cells, placement.cells) if len(placement.cells) > 1 else ())
    return [n for n, (guest, cell) in cells for node in guest.device_nodes if node != cell.node]


def of(demand: Demand, placement: Placement, machine: Machine) -> Iterator[str]:
    if far := frozenset(demand.device_nodes) - placement.nodes:
        is_torn = not placement.nodes.isdisjoint(demand.device_nodes)
        why = "its devices are on several nodes" if is_torn else "too little there is free for it"
        yield f"is on node {pack(placement.nodes)}, away from a device on node {pack(far)}: {why}"
    elif cells := frozenset(_cells_far_from_devices(demand, placement)):
        yield f"has cell {pack(cells)} on another node than a device below its expander bus"
    if demand.is_spread:
        return
    cores, cpus = demand.vcpus // placement.threads, frozenset(placement.cpus)
    l3s = sum(1 for domain in machine.domains if domain.cpus & cpus)
    if l3s > (needed := _fewest((len(domain.cores) for domain in machine.domains), cores)):
        yield f"is scattered over {l3s} L3s, where {counted(needed, 'L3')} could hold it"
    threads = max(map(len, machine.cores))
    needed = max(
        _fewest((len(node.cpus) // threads for node in machine.nodes), cores),
        _fewest((UNKNOWN if n.memory is None else n.memory for n in machine.nodes), demand.memory),
        len(placement.nodes.intersection(demand.device_nodes)),
    )
    if (nodes := len(placement.nodes)) > needed:
        yield f"is scattered over {nodes} nodes, where {counted(needed, 'node')} could hold it"


def intrusions(
    placement: Placement, layout: Layout, pooled_slices: Mapping[str, CpuSet]
) -> Iterator[str]:
    """Names the CPUs that it takes from work other than VMs."""
    for role, cpus in layout.roles.items():
        is_for_vms = cpus in (layout.unclaimed, pooled_slices.get(LIBVIRT_SLICE))
        if not is_for_vms and (shared := cpus & placement.cores):
            yield f"shares CPUs {pack(shared)} with {role}, since --cpus includes them"


def _fewest(sizes: Iterable[int], amount: int) -> int:
    return 1 + sum(total < amount for total in accumulate(sorted(sizes, reverse=True)))
