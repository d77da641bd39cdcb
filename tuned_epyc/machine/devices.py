"""Reads devices, the names that users know them by, and their interrupts from sysfs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import basename

from tuned_epyc.machine.cpuset import CpuSet, parse_mask, union
from tuned_epyc.machine.model import Device, Irq, Link, Machine
from tuned_epyc.machine.pci import ADDRESS_IN_PATH, PCI_FOLDER, read_device
from tuned_epyc.machine.tree import NODE_FOLDER, Tree

NET_FOLDER = "/sys/class/net"
PLATFORM = "irq:"  # Starts the address of an interrupt that no PCI device owns.

_CLASSES = ("net", "block", "nvme", "infiniband", "drm")
# Before Linux 6.12 only a write shows that the kernel manages an IRQ. It always manages these.
_ALWAYS_MANAGED = re.compile(r"nvme\d+q[1-9]\d*|virtio\d+-(req\.\d+|request)|timer")
# Older kernels keep the PCI address in the upper bits of an MSI's hardware number.
_MSI_INDEX_BITS = 0x7FF


def affinity_file(irq: int) -> str:
    return f"/proc/irq/{irq}/smp_affinity_list"


def default_on_node(tree: Tree, irq: int, default: CpuSet) -> CpuSet:
    """The kernel gives a new IRQ that part of the default mask which is on its node."""
    node = tree.get(f"/proc/irq/{irq}/node")
    return default & tree.cpus(f"{NODE_FOLDER}/node{node}/cpulist") or default


def transmit_map_files(tree: Tree, link: str) -> list[str]:
    folder = f"{NET_FOLDER}/{link}/queues"
    return [f"{folder}/tx-{queue}/xps_cpus" for queue in tree.numbered(folder, "tx-")]


def link_with_index(tree: Tree, ifindex: int) -> str | None:
    """A link keeps its index when it is renamed."""
    links = tree.entries(NET_FOLDER)
    return next((n for n in links if tree.get(f"{NET_FOLDER}/{n}/ifindex") == str(ifindex)), None)


def with_devices(machine: Machine, tree: Tree) -> Machine:
    own, stacked = _class_entries(tree)
    unclaimed = set(tree.numbered("/proc/irq"))
    devices = []
    for address in sorted({*tree.entries(PCI_FOLDER), *own}):
        folder = f"{PCI_FOLDER}/{address}"
        drivers = [f"{folder}/driver", *(f"{entry}/device/driver" for entry in own[address])]
        irqs = _claim_irqs(tree, folder, unclaimed)
        in_use = tuple(irq for irq in irqs if irq.name)
        allocation = _allocation(tree, address, in_use)
        devices.append(
            read_device(machine, tree, address)._replace(
                names=tuple(dict.fromkeys([*map(basename, own[address]), *stacked[address]])),
                drivers=tuple(sorted({basename(tree.link(link)) for link in drivers} - {""})),
                irqs=in_use,
                idle_irqs=tuple(irq for irq in irqs if not irq.name),
                epoch=f"{allocation} {_link_marks(tree, own[address])}",
                allocation=allocation,
                links=tuple(_links(tree, own[address])),
            )
        )
    platform = defaultdict(list)  # The serial port, ACPI, the IOMMU.
    for irq in read_irqs(tree, sorted(unclaimed)):
        if irq.name:
            platform[PLATFORM + irq.name].append(irq)
    for address, irqs in sorted(platform.items()):
        devices.append(Device(address, None, machine.cpus, irqs=tuple(_with_unique_vectors(irqs))))
    return machine._replace(devices=tuple(devices))


def _class_entries(tree: Tree) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Gives the class entries that each device owns, and the names that are stacked on it."""
    own: dict[str, list[str]] = defaultdict(list)
    stacked: dict[str, list[str]] = defaultdict(list)
    for kind in _CLASSES:
        for name in tree.entries(f"/sys/class/{kind}"):
            entry = f"/sys/class/{kind}/{name}"
            if tree.exists(f"{entry}/partition") or (kind == "drm" and "-" in name):
                continue
            owner, below = _owner(tree, entry), _owners_below(tree, entry)
            # On Azure, a synthetic NIC stands for the PCI function that is joined to it.
            if owner and not (below and owner == name):
                own[owner].append(entry)
            for owner in below:
                stacked[owner] += filter(None, [name, tree.get(f"{entry}/dm/name")])
    return own, stacked


def _owner(tree: Tree, entry: str) -> str:
    target = tree.link(entry)
    if addresses := ADDRESS_IN_PATH.findall(target):
        return str(addresses[-1])
    return basename(entry) if target and "/virtual/" not in target else ""


def _owners_below(tree: Tree, entry: str) -> set[str]:
    """The devices under a bond, VLAN, bridge, RAID set, volume or multipath NVMe disk."""
    if entry.startswith(NET_FOLDER):
        lower = (name for name in tree.entries(entry) if name.startswith("lower_"))
        below = [f"{NET_FOLDER}/{name.removeprefix('lower_')}" for name in lower]
    elif "/nvme-subsystem/" in tree.link(entry):
        subsystem = f"{entry}/../.." if tree.exists(f"{entry}/partition") else f"{entry}/.."
        below = [f"/sys/class/nvme/{name}" for name in tree.entries(subsystem)]
    else:
        below = [f"/sys/class/block/{name}" for name in tree.entries(f"{entry}/slaves")]
    owners = {_owner(tree, lower) for lower in below}
    deeper = {lower: _owners_below(tree, lower) for lower in below}
    stand_ins = {basename(lower) for lower, found in deeper.items() if found}
    return owners.union(*deeper.values()) - stand_ins - {""}


def _claim_irqs(tree: Tree, folder: str, unclaimed: set[int]) -> list[Irq]:
    """A legacy line that devices share goes to the first of them."""
    numbers = tree.numbered(f"{folder}/msi_irqs")
    if not numbers and tree.link(f"{folder}/driver"):
        line = int(tree.get(f"{folder}/irq") or 0)
        # Firmware writes 255 for no line, and that number may be another device's message.
        is_line = line not in (0, 255) and "MSI" not in tree.get(
            f"/sys/kernel/irq/{line}/chip_name"
        )
        numbers = [line] if is_line else []
    numbers = [number for number in numbers if number in unclaimed]
    unclaimed.difference_update(numbers)
    return _with_unique_vectors(list(read_irqs(tree, numbers)))


def read_irqs(tree: Tree, numbers: list[int]) -> Iterator[Irq]:
    for number in numbers:
        name = tree.get(f"/sys/kernel/irq/{number}/actions")
        affinity = tree.stat(affinity_file(number))
        if affinity:
            vector = int(tree.get(f"/sys/kernel/irq/{number}/hwirq") or 0) & _MSI_INDEX_BITS
            managed = not affinity.st_mode & 0o200 or bool(_ALWAYS_MANAGED.fullmatch(name))
            yield Irq(number, str(vector), name, managed)


def _with_unique_vectors(irqs: list[Irq]) -> list[Irq]:
    """Some interrupt chips give every vector the same hardware number."""
    if len({irq.vector for irq in irqs}) < len(irqs):
        return [irq._replace(vector=str(index)) for index, irq in enumerate(irqs)]
    return sorted(irqs, key=lambda irq: int(irq.vector))


def has_new_vectors(tree: Tree, device: Device) -> bool:
    """A device takes up its vectors in order, so the first of each kind is enough."""
    if device.idle_irqs and tree.get(f"/sys/kernel/irq/{device.idle_irqs[0].number}/actions"):
        return True
    was = device.allocation
    return bool(was) and _allocation(tree, device.address, device.irqs) != was


def _allocation(tree: Tree, address: str, irqs: Sequence[Irq]) -> int:
    file = tree.stat(f"{PCI_FOLDER}/{address}/msi_irqs/{irqs[0].number}") if irqs else None
    return file.st_ino if file else 0


def _links(tree: Tree, entries: list[str]) -> Iterator[Link]:
    for nic in (entry for entry in entries if entry.startswith(NET_FOLDER)):
        maps = [parse_mask(tree.get(file)) for file in transmit_map_files(tree, basename(nic))]
        index, is_threaded = int(tree.get(f"{nic}/ifindex") or 0), tree.get(f"{nic}/threaded")
        yield Link(basename(nic), index, len(maps), union(maps), is_threaded not in ("", "0"))


def _link_marks(tree: Tree, entries: list[str]) -> list[object]:
    marks: list[object] = []
    for nic in (entry for entry in entries if entry.startswith(NET_FOLDER)):
        is_up = int(tree.get(f"{nic}/flags") or "0", 16) & 1
        marks += [is_up, len(tree.entries(f"{nic}/queues"))]
        marks += [tree.get(f"{nic}/{name}") for name in ("ifindex", "carrier_up_count", "mtu")]
    return marks
