"""The frozen description of a server, whichever reader it came from.

Named tuples, since importing dataclasses would take a sixth of the time of tuned-epyc cpus.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from tuned_epyc.machine.cpuset import CpuSet, pack, union

NVIDIA, AMD = 0x10DE, 0x1002

_VGA = 0x0300
# An old BMC's chip, and the graphics of EPYC 4004 and 4005, serve only the console.
_CONSOLES = ((AMD, 0x515E), (AMD, 0x164E), (AMD, 0x13C0))
_KINDS = {
    **dict.fromkeys([0x0302, 0x0380, 0x1200], "gpu"),
    **dict.fromkeys([0x0207, 0x0208, 0x0C06], "infiniband"),
    0x02: "network",
    0x01: "storage",
}


class Processor(NamedTuple):
    name: str = ""
    vendor: str = ""
    family: int = 0
    model: int = 0

    @property
    def cpuinfo(self) -> str:
        """These fields as /proc/cpuinfo has them."""
        return (
            f"vendor_id\t: {self.vendor}\ncpu family\t: {self.family}\n"
            f"model\t\t: {self.model}\nmodel name\t: {self.name}\n"
        )


class Node(NamedTuple):
    id: int
    cpus: CpuSet
    memory: int | None  # Bytes, or None where the source does not say.
    hugepages: Mapping[int, int] = MappingProxyType({})  # Persistent pages, by size in bytes.
    distances: Mapping[int, int] = MappingProxyType({})

    @property
    def has_memory(self) -> bool:
        return self.memory != 0

    def distance(self, other: int) -> int:
        return self.distances.get(other, 10 if other == self.id else 20)


class Irq(NamedTuple):
    number: int
    vector: str  # Names the interrupt within its device. Numbers get reused.
    name: str
    managed: bool = False


class Link(NamedTuple):
    """A network interface of a device."""

    name: str
    ifindex: int
    transmit_queues: int
    mapped_cpus: CpuSet  # XPS gives these CPUs a transmit queue.
    is_threaded: bool  # Its NAPIs run in kernel threads.


class PciIdentity(NamedTuple):
    pci_class: int = 0  # With its subclass, as in 0x0302.
    vendor: int = 0
    product: int = 0

    @property
    def kind(self) -> str:
        """Gives gpu, infiniband, network or storage, and nothing for other devices."""
        if self.pci_class == _VGA:
            is_card = self.vendor in (NVIDIA, AMD) and self[1:] not in _CONSOLES
            return "gpu" if is_card else ""
        return _KINDS.get(self.pci_class) or _KINDS.get(self.pci_class >> 8, "")


class Device(NamedTuple):
    address: str
    node: int | None
    cpus: CpuSet
    names: tuple[str, ...] = ()  # Its own, then those of the bonds, VLANs and volumes above it.
    drivers: tuple[str, ...] = ()
    irqs: tuple[Irq, ...] = ()
    idle_irqs: tuple[Irq, ...] = ()  # Without a handler, as while a link is down.
    epoch: str = ""  # Changes when the driver may have set its interrupts up anew.
    allocation: int = 0  # Changes when it has allocated them anew, even with the same numbers.
    links: tuple[Link, ...] = ()
    identity: PciIdentity = PciIdentity()
    rdma_name: str = ""
    link_speed: float = 0  # Of a NIC's PCIe link, in GB/s.
    bridges: tuple[str, ...] = ()  # The addresses of those above it, from the root down.

    @property
    def kind(self) -> str:
        return self.identity.kind

    @property
    def is_nic(self) -> bool:
        return self.kind in ("network", "infiniband")


class RuntimeGpu(NamedTuple):
    """A GPU that is split into partitions has one of these for each."""

    device: Device
    file: str
    uuid: str = ""


class Domain(NamedTuple):
    """Allocation works on these: the cores of one L3, or of a socket without any, in one node."""

    cpus: CpuSet
    cores: tuple[CpuSet, ...]
    node: int | None
    package: int


class _Parts(NamedTuple):
    packages: tuple[CpuSet, ...]
    l3s: tuple[CpuSet, ...]
    cores: tuple[CpuSet, ...]
    nodes: tuple[Node, ...]
    devices: tuple[Device, ...] = ()
    processor: Processor = Processor()
    warnings: tuple[str, ...] = ()
    dies: tuple[CpuSet, ...] = ()  # As reported, which may be not at all. See zen.dies.


class Machine(_Parts):
    """Holds online CPUs only. Packages, L3s and cores are in hwloc's logical order."""

    @cached_property
    def cpus(self) -> CpuSet:
        return union(self.cores)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """Gives every CPU in logical order, which puts siblings together."""
        return tuple(cpu for core in self.cores for cpu in sorted(core))

    @cached_property
    def node_by_id(self) -> Mapping[int, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def node_of(self) -> Mapping[int, int]:
        return {cpu: node.id for node in self.nodes for cpu in node.cpus}

    @cached_property
    def domains(self) -> tuple[Domain, ...]:
        package_of, l3_of = index_by_cpu(self.packages), index_by_cpu(self.l3s)
        groups: dict[tuple[int, int | None, int | None], list[CpuSet]] = {}
        for core in self.cores:
            cpu = min(core)
            key = package_of[cpu], self.node_of.get(cpu), l3_of.get(cpu)
            groups.setdefault(key, []).append(core)
        return tuple(
            Domain(union(cores), tuple(cores), node, package)
            for (package, node, _), cores in groups.items()
        )

    @cached_property
    def gpus(self) -> tuple[Device, ...]:
        """They come in PCI order."""
        return tuple(sorted((d for d in self.devices if d.kind == "gpu"), key=lambda d: d.address))

    def local_cpus(self, device: Device) -> CpuSet:
        """A device on a node without CPUs gets those of the nearest node."""
        if device.cpus or device.node is None:
            return device.cpus
        nearest = self.nearest(device.node, (node for node in self.nodes if node.cpus))
        return nearest.cpus if nearest else device.cpus

    def nearest(self, origin: int, candidates: Iterable[Node]) -> Node | None:
        start = self.node_by_id[origin]
        return min(candidates, key=lambda node: (start.distance(node.id), node.id), default=None)

    def memory_nodes(self, cpus: CpuSet) -> CpuSet:
        """Gives the nodes whose memory is local to these CPUs, or the next best."""
        with_memory = [node for node in self.nodes if node.has_memory]
        found = (self.nearest(node.id, with_memory) for node in self.nodes if node.cpus & cpus)
        return frozenset(node.id for node in [*filter(None, found)] or with_memory)


def index_by_cpu(sets: Iterable[CpuSet]) -> dict[int, int]:
    return {cpu: index for index, cpus in enumerate(sets) for cpu in cpus}


def assemble(
    order: Sequence[int],
    packages: Iterable[CpuSet],
    l3s: Iterable[CpuSet],
    cores: Iterable[CpuSet],
    nodes: Iterable[Node],
    processor: Processor,
) -> Machine:
    """Makes a consistent Machine of what firmware claims. order lists the online CPUs."""
    online = frozenset(order)
    position = {cpu: index for index, cpu in enumerate(order)}
    warnings = []

    def disjoint(kind: str, sets: Iterable[CpuSet]) -> list[CpuSet]:
        """A CPU that is claimed twice stays with the first claim."""
        free, kept = set(online), []
        for claimed in (cpus & online for cpus in sets):
            kept.append(claimed & free)
            free -= claimed
            if kept[-1] != claimed:
                warnings.append(f"several {kind} claim CPUs {pack(claimed - kept[-1])}")
        return kept

    def in_order(sets: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
        return tuple(
            sorted(filter(None, sets), key=lambda cpus: min(map(position.__getitem__, cpus)))
        )

    package_sets, core_sets = disjoint("sockets", packages), disjoint("cores", cores)
    package_sets.append(online - union(package_sets))
    core_sets += [frozenset([cpu]) for cpu in online - union(core_sets)]
    l3_sets = in_order(disjoint("L3 caches", l3s))
    by_id = sorted({node.id: node for node in nodes}.values(), key=lambda node: node.id)
    node_sets = disjoint("nodes", (node.cpus for node in by_id))
    node_of = index_by_cpu(node_sets)
    if split := [l3 for l3 in l3_sets if len({node_of.get(cpu) for cpu in l3}) > 1]:
        warnings.append(f"the L3 of CPUs {pack(split[0])} spans nodes; each part counts as one")
    if nodeless := online - union(node_sets):
        warnings.append(f"CPUs {pack(nodeless)} are in no node")
    return Machine(
        packages=in_order(package_sets),
        l3s=l3_sets,
        cores=in_order(core_sets),
        nodes=tuple(node._replace(cpus=cpus) for node, cpus in zip(by_id, node_sets)),
        processor=processor,
        warnings=tuple(dict.fromkeys(warnings)),
    )
