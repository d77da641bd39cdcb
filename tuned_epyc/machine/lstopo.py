"""Reads the XML that lstopo writes, in formats 1 to 3."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tuned_epyc.errors import InputError
from tuned_epyc.machine import cpuset, xmlfile
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.model import Device, Machine, Node, PciIdentity, Processor, assemble

_RDMA = ("3", "48")  # Format 3 has a set of bits where the others have a number.


def parse(data: bytes) -> Machine:
    topology = xmlfile.parse(data)
    root = topology.find("object")
    if topology.tag != "topology" or root is None:
        raise InputError("it is no lstopo file; write one with lstopo machine.xml")
    objects = defaultdict(list)
    for element in root.iter("object"):
        objects[_kind(element)].append(element)
    allowed = _cpus(root, "allowed_cpuset") or _cpus(root)
    threads = (cpuset.number(pu.get("os_index", "")) for pu in objects["PU"])
    order = [cpu for cpu in dict.fromkeys(threads) if cpu in allowed]
    if not order:
        raise InputError("it lists no CPUs; write it again with lstopo machine.xml")
    machine = assemble(
        order,
        packages=map(_cpus, objects["Package"]),
        l3s=map(_cpus, objects["L3Cache"]),
        cores=map(_cpus, objects["Core"]),
        nodes=_nodes(topology, objects["NUMANode"] or [root]),
        processor=_processor(root),
    )
    dies = tuple(map(_cpus, objects["Die"]))
    return machine._replace(devices=tuple(_devices(root, machine)), dies=dies)


def _kind(element: Element) -> str:
    kind = element.get("type", "")
    return {"Socket": "Package", "Cache": f"L{element.get('depth')}Cache"}.get(kind, kind)


def _cpus(element: Element, attribute: str = "cpuset") -> CpuSet:
    return cpuset.parse_mask(element.get(attribute, ""))


def _nodes(topology: Element, elements: list[Element]) -> list[Node]:
    ids = [cpuset.number(element.get("os_index", "0")) for element in elements]
    distances = _distances(topology, ids)
    # hwloc leaves out a size of 0, and also a size that it does not know.
    knows_memory = any(element.get("local_memory") for element in elements)
    # Format 3 has the page sizes for the whole machine, and no counts.
    sizes = (i.get("value", "") for i in topology.iter("info") if i.get("name") == "PageSizes")
    listed = dict.fromkeys(map(int, re.findall("[0-9]+", next(sizes, ""))), 0)
    nodes, claimed = [], set[int]()
    # It lends a node without CPUs those of its neighbours, so the narrowest claim wins.
    for node, element in sorted(
        zip(ids, elements), key=lambda pair: (len(_cpus(pair[1])), pair[0])
    ):
        pages = {
            int(page.get("size", 0)): int(page.get("count", 0))
            for page in element.findall("page_type")
        }
        nodes.append(
            Node(
                id=node,
                cpus=_cpus(element) - claimed,
                memory=int(element.get("local_memory", 0)) if knows_memory else None,
                hugepages={size: count for size, count in (pages or listed).items() if size > 4096},
                distances=distances.get(node, {}),
            )
        )
        claimed |= nodes[-1].cpus
    return nodes


def _distances(topology: Element, ids: list[int]) -> dict[int, dict[int, int]]:
    values: list[int] = []
    if (old := topology.find("object/distances")) is not None:
        base = float(old.get("latency_base", 1))
        values = [round(float(latency.get("value", 0)) * base) for latency in old]
    for table in topology.findall("distances2[@type='NUMANode']"):
        if table.get("name", "NUMALatency") == "NUMALatency":
            ids, values = _integers(table, "indexes"), _integers(table, "u64values")
    if len(values) != len(ids) ** 2:
        return {}
    rows = (values[row * len(ids) : (row + 1) * len(ids)] for row in range(len(ids)))
    return {node: dict(zip(ids, row)) for node, row in zip(ids, rows)}


def _integers(table: Element, tag: str) -> list[int]:
    return [int(word) for part in table.findall(tag) for word in (part.text or "").split()]


def _processor(root: Element) -> Processor:
    info = {element.get("name"): element.get("value", "") for element in root.iter("info")}
    return Processor(
        name=info.get("CPUModel", "").strip(),
        vendor=info.get("CPUVendor", ""),
        family=int(info.get("CPUFamilyNumber", 0)),
        model=int(info.get("CPUModelNumber", 0)),
    )


def _devices(root: Element, machine: Machine) -> Iterator[Device]:
    """A device is local to the nearest object above it that has CPUs."""
    pending: list[tuple[Element, Element, tuple[str, ...]]] = [(root, root, ())]
    while pending:
        element, above, bridges = pending.pop()
        children = element.findall("object")
        if element.get("type") in ("PCIDev", "OSDev"):
            named = [child for child in element.iter("object") if child.get("type") == "OSDev"]
            rdma = (own.get("name", "") for own in named if own.get("osdev_type") in _RDMA)
            names = tuple(child.get("name", "") for child in named)
            cpus = _cpus(above) & machine.cpus
            nodes = {machine.node_of.get(cpu) for cpu in cpus}
            address = element.get("pci_busid") or element.get("name", "")
            node, identity = nodes.pop() if len(nodes) == 1 else None, _identity(element)
            yield Device(
                address,
                node,
                cpus,
                names,
                identity=identity,
                rdma_name=next(rdma, ""),
                link_speed=float(element.get("pci_link_speed", 0)),
                bridges=bridges,
            )
            children = [child for child in children if child.get("type") != "OSDev"]
        local = element if element.get("cpuset") else above
        below = (*bridges, *filter(None, [element.get("pci_busid")]))
        pending += [(child, local, below) for child in reversed(children)]


def _identity(element: Element) -> PciIdentity:
    match = re.match(r"(\w{4}) \[(\w{4}):(\w{4})\]", element.get("pci_type", ""))
    return PciIdentity(*(int(digits, 16) for digits in (match.groups() if match else ())))
