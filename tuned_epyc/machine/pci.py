"""Reads what kind of device each PCI function is, and where it is plugged in."""

from __future__ import annotations

import re

from tuned_epyc.machine.model import Device, Machine, PciIdentity
from tuned_epyc.machine.tree import Tree

PCI_FOLDER = "/sys/bus/pci/devices"
ADDRESS_IN_PATH = re.compile(r"/([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])(?=/)")

_NETWORK_OR_DISPLAY = (0x02, 0x03, 0x12)


def read_device(machine: Machine, tree: Tree, address: str) -> Device:
    """Gives the device without its names and interrupts."""
    folder = f"{PCI_FOLDER}/{address}"
    node = machine.node_by_id.get(int(tree.get(f"{folder}/numa_node") or -1))
    device = Device(
        address,
        node.id if node else None,
        node.cpus if node else machine.cpus,
        identity=_identity(tree, address),
        bridges=tuple(ADDRESS_IN_PATH.findall(tree.link(folder))),
    )
    if not device.is_nic:
        return device
    lanes, rate = (link_figure(tree, address, f"max_link_{name}") for name in ("width", "speed"))
    rdma_name = min(tree.entries(f"{folder}/infiniband"), default="")
    return device._replace(rdma_name=rdma_name, link_speed=lanes * rate / 8)


def link_figure(tree: Tree, address: str, name: str) -> float:
    """Gives lanes or GT/s, and 0 where the kernel does not know."""
    match = re.match(r"\d+(\.\d+)?", tree.get(f"{PCI_FOLDER}/{address}/{name}"))
    return float(match[0]) if match and match[0] != "255" else 0


def with_gpus_and_nics(machine: Machine, tree: Tree) -> Machine:
    """Reads only the devices that ranks need, since each rank does so at its start."""
    devices = []
    for address in tree.entries(PCI_FOLDER):
        if _identity(tree, address).kind not in ("", "storage"):
            folders = (f"{PCI_FOLDER}/{address}/{kind}" for kind in ("net", "infiniband", "drm"))
            names = tuple(name for folder in folders for name in tree.entries(folder))
            devices.append(read_device(machine, tree, address)._replace(names=names))
    return machine._replace(devices=tuple(devices))


def _identity(tree: Tree, address: str) -> PciIdentity:
    def number(name: str) -> int:
        return int(tree.get(f"{PCI_FOLDER}/{address}/{name}") or "0", 16)

    pci_class = number("class") >> 8
    if pci_class >> 8 not in _NETWORK_OR_DISPLAY:
        return PciIdentity(pci_class)
    return PciIdentity(pci_class, number("vendor"), number("device"))
