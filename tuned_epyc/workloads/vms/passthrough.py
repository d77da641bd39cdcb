"""Finds the host nodes of the devices that a domain is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from tuned_epyc.machine.model import Machine
from tuned_epyc.workloads.vms.elements import integer, text_of
from tuned_epyc.workloads.vms.model import Demand

# Only the host knows which devices stand behind "network NAME" and "mdev UUID".
Aliases = Mapping[str, Sequence[str]]


def with_devices(
    demand: Demand, domain: Element, machine: Machine, aliases: Aliases
) -> tuple[Demand, list[str]]:
    """Also gives the reason for each device whose node is not known."""
    nodes_with_cpus = [node for node in machine.nodes if node.cpus]
    if len(nodes_with_cpus) < 2:
        return demand, []
    found, unknown = [], []
    for element, name in _sources(domain, aliases):
        devices = [d for d in machine.devices if name == d.address or name in d.names]
        homes = {device.node for device in devices if device.node is not None}
        nearest = (machine.nearest(home, nodes_with_cpus) for home in homes)
        found += [(node.id, _guest_cell(domain, element)) for node in nearest if node]
        if not homes:
            why = "firmware gives it no node" if devices else "this machine does not have it"
            unknown.append(f"cannot be put beside its device {name}: {why}")
    cells = tuple(
        cell._replace(device_nodes=tuple(node for node, own in found if own == index))
        for index, cell in enumerate(demand.cells)
    )
    return replace(demand, cells=cells, device_nodes=tuple(node for node, _ in found)), unknown


def pci_address(address: Element) -> str:
    parts = (address.get(name, "0") for name in ("domain", "bus", "slot", "function"))
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(integer(n, "a PCI address") for n in parts))


def _sources(domain: Element, aliases: Aliases) -> Iterator[tuple[Element, str]]:
    for element in domain.findall("devices/*"):
        actual = element.find("actual")  # A running domain has the function that it was given.
        described = element if actual is None else actual
        source, address = described.find("source"), described.find("source/address")
        kind = element.tag, described.get("type")
        if source is None:
            continue
        if kind in (("hostdev", "pci"), ("interface", "hostdev"), ("disk", "nvme")):
            is_pci = address is not None and address.get("type", "pci") == "pci"
            yield from [(element, pci_address(address))] if address is not None and is_pci else []
        elif kind == ("interface", "direct") and source.get("mode") == "passthrough":
            yield element, source.get("dev", "")
        elif kind == ("interface", "network"):
            names = aliases.get(f"network {source.get('network')}", ())
            yield from ((element, name) for name in names)
        elif kind == ("hostdev", "mdev") and address is not None:
            alias = f"mdev {address.get('uuid', '').lower()}"
            yield from ((element, name) for name in aliases.get(alias, [alias]))


def _guest_cell(domain: Element, device: Element) -> int | None:
    """A device below an expander bus belongs to that bus's cell."""
    buses = {c.get("index"): c for c in domain.findall("devices/controller[@type='pci']")}
    element: Element | None = device
    while element is not None:
        if element is not device and (cell := text_of(element.find("target/node"))):
            return integer(cell, "an expander bus's <node>")
        address = element.find("address[@bus]")
        bus = None if address is None else str(integer(address.get("bus", ""), "a PCI bus"))
        element = buses.pop(bus, None) if bus else None
    return None
