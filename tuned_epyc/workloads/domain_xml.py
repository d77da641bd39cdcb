"""Reads and writes the parts of libvirt's domain XML that say where a VM runs."""

from __future__ import annotations

import re
from collections import Counter
from xml.etree.ElementTree import Element, SubElement

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.workloads.vms import ORDINARY, Claim, Placement

# More vCPUs need x2APIC ids, which need interrupt remapping.
_MAX_PLAIN_VCPUS = 255


def new_domain(name: str) -> Element:
    domain = Element("domain", type="kvm")
    SubElement(domain, "name").text = name
    SubElement(SubElement(domain, "os"), "type", arch="x86_64", machine="q35").text = "hvm"
    SubElement(SubElement(domain, "features"), "acpi")
    SubElement(_child(domain, "features"), "apic")
    return domain


def size_of(element: Element | None, attribute: str = "") -> int:
    """Bytes. To libvirt, KB is 1,000 bytes, and both K and KiB are 1,024."""
    if element is None:
        return 0
    number = (element.get(attribute) if attribute else element.text) or ""
    unit = element.get("unit", "KiB").lower()
    match = re.fullmatch(r"b|bytes?|([kmgtpe])(ib|b)?", unit)
    if not match or not re.fullmatch(r"[0-9]{1,20}", number.strip()):
        raise InputError(f"<{element.tag}> has the size {quote(number + ' ' + unit)}")
    base = 1000 if match[2] == "b" else 1024
    return int(int(number) * base ** " kmgtpe".index(match[1] or " "))


def _numbers(element: Element | None, attribute: str) -> CpuSet:
    """libvirt's lists may exclude, as in 0-7,^3."""
    parts = ("" if element is None else element.get(attribute, "")).replace(" ", "").split(",")
    wanted = cpuset.parse(",".join(part for part in parts if not part.startswith("^")))
    return wanted - cpuset.parse(",".join(part[1:] for part in parts if part.startswith("^")))


def _is_in_pool(domain: Element) -> bool:
    return domain.findtext("resource/partition", "").split("/")[:2] == ["", "epyc"]


def _slice_of(domain: Element) -> str:
    partition = domain.findtext("resource/partition", "").strip().strip("/") or "machine"
    return partition.replace("/", "-") + ".slice"


def claim_of(domain: Element, default_page: int = 0, *, is_running: bool = False) -> Claim:
    """default_page is the host's default hugepage size, where it is known."""
    vcpus, io, emulator = (
        union(_numbers(pin, "cpuset") for pin in domain.findall(f"cputune/{tag}"))
        for tag in ("vcpupin", "iothreadpin", "emulatorpin")
    )
    cpus = (vcpus or _numbers(domain.find("vcpu"), "cpuset")) | (io - emulator)
    page_size = ORDINARY
    if (pages := domain.find("memoryBacking/hugepages")) is not None:
        page_size = size_of(pages.find("page"), "size") or default_page or 2 << 20
    cells = {
        cell.get("id", str(index)): size_of(cell, "memory")
        for index, cell in enumerate(domain.findall("cpu/numa/cell"))
    }
    bindings = {node.get("cellid"): node for node in domain.findall("numatune/memnode")}
    memory = Counter[tuple[int, int]]()
    for cell, amount in (cells or {"0": size_of(domain.find("memory"))}).items():
        nodes = _numbers(bindings.get(cell, domain.find("numatune/memory")), "nodeset") or {-1}
        memory.update({(node, page_size): amount // len(nodes) for node in nodes})
    return Claim(domain.findtext("name", "").strip(), cpus, memory, is_running, _slice_of(domain))


def merge(domain: Element, placement: Placement, machine: Machine) -> None:
    """Replaces the placement that the domain has, and keeps all else."""
    _check_placeable(domain, placement)
    for tag in ("memory", "currentMemory"):
        element = _child(domain, tag)
        element.text = str(placement.memory >> 10)
        element.set("unit", "KiB")
    _back_with_pages(domain, placement.page_size)
    _pin(domain, placement)
    _bind_memory(domain, placement)
    _join_slice(domain, placement.slice)
    _shape_cpu(domain, placement, machine)
    if len(placement.cpus) > _MAX_PLAIN_VCPUS:
        _child(_child(domain, "features"), "ioapic").set("driver", "qemu")
        iommu = _child(_child(domain, "devices"), "iommu", model="intel")
        _child(iommu, "driver").attrib.update(intremap="on", eim="on")


def _check_placeable(domain: Element, placement: Placement) -> None:
    # libvirt would add them to the cells, which already have all of <memory>.
    if domain.find("devices/memory") is not None:
        raise InputError("the domain has <memory> devices; remove them, and give it --memory")
    is_q35 = any("q35" in kind.get("machine", "") for kind in domain.findall("os/type"))
    if len(placement.cpus) > _MAX_PLAIN_VCPUS and not is_q35:
        raise InputError(
            f"more than {_MAX_PLAIN_VCPUS} vCPUs need a q35 machine; change the domain's <type>, "
            "or give it fewer --vcpus"
        )


def _child(parent: Element, tag: str, **defaults: str) -> Element:
    found = parent.find(tag)
    return SubElement(parent, tag, defaults) if found is None else found


def _drop(parent: Element, *tags: str) -> None:
    parent[:] = [child for child in parent if child.tag not in tags]


def _drop_if_empty(domain: Element, tag: str) -> None:
    if len(_child(domain, tag)) == 0:
        _drop(domain, tag)


def _back_with_pages(domain: Element, size: int) -> None:
    backing = _child(domain, "memoryBacking")
    _drop(backing, "hugepages")
    if size:
        for clash in ("allocation[@mode='ondemand']", "source[@type='anonymous']"):
            backing[:] = [child for child in backing if child not in backing.findall(clash)]
        SubElement(SubElement(backing, "hugepages"), "page", size=str(size >> 10), unit="KiB")
    _drop_if_empty(domain, "memoryBacking")


def _pin(domain: Element, placement: Placement) -> None:
    vcpu, count = _child(domain, "vcpu"), str(len(placement.cpus))
    if (vcpu.text or "").strip() != count:  # These describe hotplug for the old count.
        _drop(domain, "vcpus")
        vcpu.attrib.pop("current", None)
    vcpu.attrib.pop("cpuset", None)
    vcpu.set("placement", "static")
    vcpu.text = count
    tune = _child(domain, "cputune")
    _drop(tune, "vcpupin", "emulatorpin")
    _forget_vcpus_from(tune, len(placement.cpus))
    for index, cpu in enumerate(placement.cpus):
        SubElement(tune, "vcpupin", vcpu=str(index), cpuset=str(cpu))
    SubElement(tune, "emulatorpin", cpuset=pack(placement.emulator))
    for pin in tune.findall("iothreadpin"):
        pin.set("cpuset", pack(placement.emulator))


def _forget_vcpus_from(parent: Element, count: int) -> None:
    """libvirt refuses a scheduler or a cache share for a vCPU that is gone."""
    for child in parent.findall("*[@vcpus]"):
        named = _numbers(child, "vcpus")
        if not (left := frozenset(vcpu for vcpu in named if vcpu < count)):
            parent.remove(child)
        elif left != named:
            child.set("vcpus", pack(left))
            _forget_vcpus_from(child, count)


def _bind_memory(domain: Element, placement: Placement) -> None:
    tune = _child(domain, "numatune")
    _drop(tune, "memory", "memnode")
    nodes = [cell.node for cell in placement.cells]
    SubElement(tune, "memory", mode="strict", nodeset=pack(frozenset(nodes)))
    for cell, node in enumerate(nodes if len(nodes) > 1 else []):
        SubElement(tune, "memnode", cellid=str(cell), mode="strict", nodeset=str(node))


def _join_slice(domain: Element, unit: str | None) -> None:
    """libvirt turns the partition /epyc/db into epyc-db.slice."""
    resource = _child(domain, "resource")
    if unit:
        _child(resource, "partition").text = "/" + unit.removesuffix(".slice").replace("-", "/")
    elif _is_in_pool(domain):
        _drop(resource, "partition")
    _drop_if_empty(domain, "resource")


def _shape_cpu(domain: Element, placement: Placement, machine: Machine) -> None:
    cells, cpu = placement.cells, _child(domain, "cpu")
    if not cpu.get("mode") and cpu.find("model") is None:
        cpu.set("mode", "host-passthrough")
    old_cell = cpu.find("numa/cell")
    _drop(cpu, "topology", "numa")
    per_socket = [
        n for package in machine.packages if (n := len(package.intersection(placement.cpus)))
    ]
    sockets = len(per_socket) if len(set(per_socket)) == 1 else 1
    cores = len(placement.cpus) // placement.threads // sockets
    SubElement(
        cpu, "topology", sockets=str(sockets), cores=str(cores), threads=str(placement.threads)
    )
    # Without it, a guest on an AMD host sees no SMT.
    if machine.processor.vendor != "GenuineIntel":
        cpu[:] = [child for child in cpu if child.get("name") != "topoext"]
        SubElement(cpu, "feature", policy="require", name="topoext")
    if len(cells) == 1 and old_cell is None:
        return
    # vhost-user and virtiofs depend on attributes such as memAccess.
    kept = {} if old_cell is None else old_cell.attrib
    numa, first = SubElement(cpu, "numa"), 0
    for index, cell in enumerate(cells):
        vcpus = pack(frozenset(range(first, first + len(cell.cpus))))
        own = {"id": str(index), "cpus": vcpus, "memory": str(cell.memory >> 10), "unit": "KiB"}
        distances = SubElement(SubElement(numa, "cell", {**kept, **own}), "distances")
        for sibling, other in enumerate(cells):
            distance = machine.node_by_id[cell.node].distance(other.node)
            SubElement(distances, "sibling", id=str(sibling), value=str(distance))
        first += len(cell.cpus)
