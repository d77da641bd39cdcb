"""Writes a placement into a domain's XML. Each element is changed where it stands."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.settings import is_own_slice
from tuned_epyc.policy.values import format_size
from tuned_epyc.workloads.vms import reading, topology
from tuned_epyc.workloads.vms.elements import (
    child,
    numbers,
    remove,
    set_numbers,
    set_size,
    set_text,
    size_of,
)
from tuned_epyc.workloads.vms.model import Placement
from tuned_epyc.workloads.vms.topology import Topology

# By the model of the IOMMU: what its driver needs for x2APIC, and to pass devices through.
_REMAPPING = {
    "intel": {"intremap": "on", "eim": "on", "caching_mode": "on"},
    "amd": {"intremap": "on", "xtsup": "on"},
}


def new_domain(name: str) -> Element:
    domain = Element("domain", type="kvm")
    SubElement(domain, "name").text = name
    SubElement(SubElement(domain, "os"), "type", arch="x86_64", machine="q35").text = "hvm"
    SubElement(domain, "features").extend(map(Element, ("acpi", "apic")))
    SubElement(domain, "cpu", mode="host-passthrough")
    return domain


def check_placeable(domain: Element) -> None:
    kind, system = domain.get("type", ""), domain.find("os/type")
    architecture = "x86_64" if system is None else system.get("arch", "x86_64")
    if kind not in ("kvm", "qemu") or architecture not in ("x86_64", "i686"):
        raise InputError(
            f"it has the type {quote(kind)} and the architecture {quote(architecture)}; only x86 "
            "domains of KVM or QEMU can be placed"
        )


def merge(domain: Element, placement: Placement, machine: Machine) -> list[str]:
    """Returns what the guest will not see as it really is."""
    _check_cache_shares(domain, placement, machine)
    _back_with_pages(domain, placement.page_size)
    _pin(domain, placement)
    _split_cell(domain, placement, machine)
    _bind_memory(domain, placement)
    _join_slice(domain, placement.slice)
    return [
        *_show_topology(domain, placement, machine),
        *_false_distances(domain, placement, machine),
    ]


def _false_distances(domain: Element, placement: Placement, machine: Machine) -> list[str]:
    nodes = {str(number): cell.node for number, cell in enumerate(placement.cells)}
    is_true = all(
        sibling.get("value") == str(machine.node_by_id[own].distance(nodes[sibling.attrib["id"]]))
        for cell, own in zip(reading.cells_of(domain), nodes.values())
        for sibling in cell.findall("distances/sibling")
        if sibling.get("id") in nodes
    )
    return [] if is_true else ["keeps its <distances>, which differ from those of its host nodes"]


def _check_cache_shares(domain: Element, placement: Placement, machine: Machine) -> None:
    """These name the host's caches by resctrl's ids, so they hold only while the L3s stay."""
    pins, cpus = reading.vcpu_pins(domain), placement.cpus
    for element in (*domain.findall("cputune/cachetune"), *domain.findall("cputune/memorytune")):
        vcpus = [vcpu for vcpu in numbers(element, "vcpus") if vcpu < len(cpus)]
        old, new = union(pins.get(v, frozenset()) for v in vcpus), {cpus[v] for v in vcpus}
        moves = any(l3.isdisjoint(old) != l3.isdisjoint(new) for l3 in machine.l3s)
        if moves and element.find("*[@id]") is not None:
            raise InputError(
                f"<{element.tag}> names host caches that its vCPUs would leave; remove it, place "
                "the domain, and write it again for the new L3s"
            )


def _back_with_pages(domain: Element, size: int) -> None:
    if not size:
        return
    for tag, name, value in (("allocation", "mode", "ondemand"), ("source", "type", "anonymous")):
        if domain.find(f"memoryBacking/{tag}[@{name}='{value}']") is not None:
            clash = f"<{tag} {name}='{value}'>"
            raise InputError(f"{clash} rules out hugepages; remove it, or use --no-hugepages")
    for device in domain.findall("devices/memory[@model='virtio-mem']"):
        if size_of(device.find("target/block")) < size and device.find("source/pagesize") is None:
            raise InputError(
                f"the <block> of its virtio-mem device is smaller than a {format_size(size)} page; "
                "raise it, or use --no-hugepages"
            )
    pages = child(child(domain, "memoryBacking"), "hugepages")
    set_size(SubElement(pages, "page"), size, "size")


def _pin(domain: Element, placement: Placement) -> None:
    vcpu, tune = child(domain, "vcpu"), child(domain, "cputune")
    vcpu.attrib.pop("cpuset", None)
    vcpu.set("placement", "static")
    pins = {pin.get("vcpu", "").strip(): pin for pin in tune.findall("vcpupin")}
    end = max(
        (at + 1 for at, element in enumerate(tune) if element.tag == "vcpupin"), default=len(tune)
    )
    new = [
        Element("vcpupin", vcpu=str(n)) for n in range(len(placement.cpus)) if str(n) not in pins
    ]
    tune[end:end] = new
    pins.update({pin.attrib["vcpu"]: pin for pin in new})
    for index, cpu in enumerate(placement.cpus):
        set_numbers(pins.pop(str(index)), "cpuset", frozenset([cpu]))
    tune[:] = [element for element in tune if element not in pins.values()]  # Of no vCPU.
    child(tune, "emulatorpin")
    for number in reading.io_thread_ids(domain):
        child(tune, "iothreadpin", iothread=str(number))
    for pin in (*tune.findall("emulatorpin"), *tune.findall("iothreadpin")):
        set_numbers(pin, "cpuset", placement.emulator)


def _split_cell(domain: Element, placement: Placement, machine: Machine) -> None:
    """The cells that a domain has stay as they are, unless it has one and needs several."""
    old, cells = reading.cells_of(domain), placement.cells
    if len(cells) <= max(1, len(old)):
        return
    # vhost-user and virtiofs depend on attributes such as memAccess.
    inherited = dict(old[0].attrib) if old else {}
    numa = child(child(domain, "cpu"), "numa")
    for index, cell in enumerate(cells):
        element = old[0] if index < len(old) else SubElement(numa, "cell", inherited)
        element.attrib.update(id=str(index), cpus=pack(frozenset(cell.vcpus)))
        set_size(element, cell.memory, "memory")
        for number, other in enumerate(cells):
            distance = machine.node_by_id[cell.node].distance(other.node)
            child(child(element, "distances"), "sibling", id=str(number)).set(
                "value", str(distance)
            )
    for page in domain.findall("memoryBacking/hugepages/page[@nodeset]"):
        if 0 in numbers(page, "nodeset"):
            set_numbers(page, "nodeset", frozenset(range(len(cells))))


def _bind_memory(domain: Element, placement: Placement) -> None:
    tune, nodes = child(domain, "numatune"), [cell.node for cell in placement.cells]
    whole = child(tune, "memory")
    whole.attrib.pop("placement", None)
    bindings = [(whole, placement.nodes)]
    for cell, node in enumerate(nodes):
        if len(nodes) > 1 or tune.find("memnode") is not None:
            bindings.append((child(tune, "memnode", cellid=str(cell)), frozenset([node])))
    for element, own in bindings:
        element.set("mode", "strict")
        set_numbers(element, "nodeset", own)
    for device in domain.findall("devices/memory"):
        for mask in device.findall("source/nodemask"):
            set_text(mask, str(nodes[reading.cell_of_device(device)]))


def _join_slice(domain: Element, unit: str | None) -> None:
    """A domain that is below the right top-level slice keeps its own partition."""
    if unit and unit != reading.home_slice_of(domain):
        partition = "/" + unit.removesuffix(".slice").replace("-", "/")
        set_text(child(child(domain, "resource"), "partition"), partition)
    elif is_own_slice(reading.slice_of(domain)):
        remove(domain, "resource/partition")


def _show_topology(domain: Element, placement: Placement, machine: Machine) -> Iterator[str]:
    cpu, shape = child(domain, "cpu"), topology.of(placement, machine)
    if shape.needs_x2apic and (obstacle := _allow_x2apic(domain)):
        choices = (
            shape.without_dies(),
            Topology(1, 1, len(placement.cpus) // shape.threads, shape.threads),
        )
        if not (plain := [choice for choice in choices if not choice.needs_x2apic]):
            raise InputError(f"APIC ids above 254 need {obstacle}, or give it fewer --vcpus")
        shape = plain[0]
        yield f"is not shown its L3s, since their APIC ids above 254 would need {obstacle}"
    elif topology.hides_l3s(shape, placement, machine):
        yield "is not shown its L3s, since its parts of them are unequal or interleaved"
    element = child(cpu, "topology")
    counts = {name: str(count) for name, count in shape._asdict().items()}
    if shape.dies == 1 and "dies" not in element.attrib:
        del counts["dies"]
    element.attrib.update(counts, **({"clusters": "1"} if "clusters" in element.attrib else {}))
    if machine.processor.vendor != "GenuineIntel" and (why := _add_topoext(cpu)):
        yield from [f"sees neither siblings nor L3s: {why}"] if max(shape[1::2]) > 1 else []
    if shape.dies > 1 and cpu.find("cache[@mode='passthrough']") is not None:
        yield "may misread its L3s, since <cache mode='passthrough'> gives it the host's sizes"
    if placement.page_size and 0 < size_of(domain.find("currentMemory")) < placement.memory:
        yield "keeps its balloon, which gives no hugepage back to the host"


def _add_topoext(cpu: Element) -> str:
    """An AMD guest learns its topology through this feature. Returns why it cannot have it."""
    if cpu.get("mode", "custom") == "custom" and cpu.find("model") is None:
        return "give it <cpu mode='host-passthrough'>, or an EPYC model"
    feature = child(cpu, "feature", name="topoext")
    is_refused = feature.attrib.setdefault("policy", "require") in ("disable", "forbid")
    return "its <cpu> turns topoext off" if is_refused else ""


def _allow_x2apic(domain: Element) -> str:
    """Returns what stands in the way, if anything."""
    if not any("q35" in kind.get("machine", "") for kind in domain.findall("os/type")):
        return "a q35 machine; change the domain's <type>"
    iommu = domain.find("devices/iommu")
    model = "intel" if iommu is None else iommu.get("model", "")
    if model not in _REMAPPING:
        return f"interrupt remapping, which <iommu model={quote(model)}> lacks; use intel or amd"
    child(child(domain, "features"), "ioapic").set("driver", "qemu")
    driver = child(child(child(domain, "devices"), "iommu", model=model), "driver")
    driver.attrib.update(_REMAPPING[model])
    return ""
