"""Finds PCIe links and switches that slow GPUs and network cards down."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator

from tuned_epyc.errors import some
from tuned_epyc.machine.model import Device
from tuned_epyc.machine.pci import PCI_FOLDER, link_figure
from tuned_epyc.observe.doctor.exam import Advice, Exam

_FIRST_EXTENDED, _CONFIG_BYTES = 0x100, 0x1000
_ACS, _ACS_CONTROL = 0x0D, 6
_REDIRECTS = 0x4 | 0x8  # Requests and completions between peers go up to the root.


def _cards(exam: Exam) -> list[Device]:
    return [device for device in exam.machine.devices if device.kind == "gpu" or device.is_nic]


def _name(device: Device) -> str:
    return (
        f"the GPU {device.address}" if device.kind == "gpu" else [*device.names, device.address][0]
    )


def degraded_links(exam: Exam) -> Iterator[Advice]:
    """The slowest link on the way counts, since a card may have a switch of its own."""
    for device in _cards(exam):
        path = (*device.bridges, device.address)
        width, able_width = (
            _least(exam, path, "current_link_width"),
            _least(exam, path[-1:], "max_link_width"),
        )
        speed, able_speed = (
            _least(exam, path, "current_link_speed"),
            _least(exam, path, "max_link_speed"),
        )
        if exam.host.exists(f"{PCI_FOLDER}/{device.address}/physfn"):
            continue  # A virtual function has its parent's link.
        if 0 < width < able_width:
            evidence = f"it has {width:g} of its {able_width:g} lanes"
        elif 0 < speed < able_speed and device.is_nic:  # An idle GPU slows its link on purpose.
            evidence = f"it runs at {speed:g} GT/s, where card and slot can do {able_speed:g}"
        else:
            continue
        yield Advice(
            "pcie-link",
            f"{_name(device)} has a slower PCIe link than it can use",
            evidence,
            "reseat the card or move it to a wider slot, and check the slot's firmware settings",
        )


def _least(exam: Exam, addresses: tuple[str, ...], name: str) -> float:
    return min(filter(None, (link_figure(exam.host, own, name) for own in addresses)), default=0)


def acs_redirects(exam: Exam) -> Iterator[Advice]:
    """Only peers below one switch could bypass the root. A VM's devices need the isolation."""
    cards = [card for card in _cards(exam) if not any("vfio" in name for name in card.drivers)]
    ports = {(switch, port) for c in cards for switch, port in zip(c.bridges[1:], c.bridges[2:])}
    peers = Counter(switch for switch, _ in ports)
    with_gpu = {bridge for card in cards if card.kind == "gpu" for bridge in card.bridges}
    shared = sorted(port for switch, port in ports if peers[switch] > 1 and switch in with_gpu)
    if blocking := [port for port in shared if _acs_control(exam, port) & _REDIRECTS]:
        yield Advice(
            "pcie-acs",
            "traffic between a GPU and its peers on one PCIe switch takes a detour through the CPU",
            f"ACS redirects it at the ports {some(blocking)}",
            "turn ACS off in firmware, or boot with pci=disable_acs_redir= and those ports; "
            "leave it on if this host passes devices to VMs",
        )


def _acs_control(exam: Exam, port: str) -> int:
    path = f"{PCI_FOLDER}/{port}/config"
    with open(exam.host.path(path), "rb") as file:
        config = file.read(_CONFIG_BYTES)
    if len(config) < _FIRST_EXTENDED:  # Only root gets more than 64 bytes.
        exam.unread.append(path)
    offset, seen = _FIRST_EXTENDED, set()
    while _FIRST_EXTENDED <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        [header] = struct.unpack_from("<I", config, offset)
        if header & 0xFFFF == _ACS:
            return int(struct.unpack_from("<H", config, offset + _ACS_CONTROL)[0])
        offset = header >> 20 & ~3
    return 0


CHECKS = (degraded_links, acs_redirects)
