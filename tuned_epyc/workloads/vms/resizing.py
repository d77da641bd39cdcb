"""Gives a domain another size, and carries along all that depends on its size."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element

from tuned_epyc.errors import InputError
from tuned_epyc.machine.cpuset import union
from tuned_epyc.policy.values import format_size
from tuned_epyc.workloads.vms import reading
from tuned_epyc.workloads.vms.elements import (
    child,
    integer,
    numbers,
    remove,
    set_numbers,
    set_size,
    set_text,
    size_of,
    text_of,
)
from tuned_epyc.workloads.vms.model import ORDINARY_UNIT

_UNLIMITED = ((1 << 53) - 1) << 10


def set_vcpus(domain: Element, count: int, threads: int) -> None:
    old = reading.vcpu_count(domain) or 1
    vcpu = child(domain, "vcpu")
    if count != old and domain.find("vcpus") is not None:
        raise InputError(f"<vcpus> gives the state of {old} vCPUs; remove it, or leave out --vcpus")
    set_text(vcpu, str(count))
    if count == old:
        return
    if "current" in vcpu.attrib:
        current = integer(vcpu.attrib["current"], "the current of <vcpu>")
        vcpu.set("current", str(count if current == old else min(current, count)))
    for tune in domain.findall("cputune"):
        _carry_vcpu_sets(tune, old, count)
    for quota in domain.findall("cputune/global_quota"):  # All vCPUs share it. -1 is no limit.
        if re.fullmatch("[0-9]{1,13}", text := text_of(quota)):
            set_text(quota, str(int(text) * count // old))
    for gone in (number for number in reading.vcpu_pins(domain) if number >= count):
        remove(domain, f"cputune/vcpupin[@vcpu='{gone}']")
    cells = reading.cells_of(domain)
    cells = [cell for cell in cells if numbers(cell, "cpus")] or cells[:1]
    if count < len(cells):
        raise InputError(f"its {len(cells)} <cell> elements need a vCPU each; give more --vcpus")
    unit = threads if count % threads == 0 and count // threads >= len(cells) else 1
    for index, cell in enumerate(cells):
        first, end = (count // unit * n // len(cells) * unit for n in (index, index + 1))
        set_numbers(cell, "cpus", frozenset(range(first, end)))


def _carry_vcpu_sets(parent: Element, old: int, count: int) -> None:
    """A scheduler or a cache share that covered the last vCPUs covers the new ones too."""
    before = [(element, numbers(element, "vcpus")) for element in parent.findall("*[@vcpus]")]
    for element, named in before:
        # libvirt writes a <vcpusched> for each vCPU.
        alike = union(own for other, own in before if _is_same_scheduler(element, other)) | named
        is_open_ended = old - 1 in named and (old == 1 or old - 2 in alike)
        added = frozenset(range(old, count) if is_open_ended else ())
        if left := frozenset(vcpu for vcpu in named if vcpu < count) | added:
            set_numbers(element, "vcpus", left)
            _carry_vcpu_sets(element, old, count)
        else:
            parent.remove(element)


def _is_same_scheduler(one: Element, other: Element) -> bool:
    is_alike = all(one.get(name) == other.get(name) for name in ("scheduler", "priority"))
    return is_alike and one.tag == other.tag == "vcpusched"


def set_memory(domain: Element, total: int, unit: int) -> None:
    """total includes the memory devices, as <memory> does. Cells get multiples of unit."""
    in_devices, cells = reading.device_memory(domain), reading.cells_of(domain)
    old_own, own = reading.own_memory(domain), total - in_devices
    old = old_own + in_devices
    if total == old:
        return
    set_size(child(domain, "memory"), total)
    sizes = [reading.page_size_of(domain, index) or unit for index in range(len(cells))]
    amounts = [
        size_of(c, "memory") * own // old_own // n * n for c, n in zip(cells, sizes) if old_own
    ]
    if amounts:
        amounts[sizes.index(min(sizes))] += own - sum(amounts)
    if min([own, *amounts]) < ORDINARY_UNIT:
        parts = "<memory> devices and <cell> elements"
        raise InputError(f"--memory {format_size(total)} is too little for its {parts}")
    for cell, amount in zip(cells, amounts):
        set_size(cell, amount, "memory")
    if 0 < (most := size_of(domain.find("maxMemory"))) < total:
        raise InputError(f"<maxMemory> is {format_size(most)}; raise it, or give less --memory")
    _carry_limits(domain, old, total)


def _carry_limits(domain: Element, old: int, total: int) -> None:
    for path in ("currentMemory", "memtune/min_guarantee"):
        if (element := domain.find(path)) is not None and size_of(element) >= min(old, total):
            set_size(element, total)
    # QEMU needs room beside the guest's memory, so each limit keeps its distance from that.
    for tag in ("hard_limit", "soft_limit", "swap_hard_limit"):
        element = domain.find(f"memtune/{tag}")
        if element is None or not 0 < size_of(element) < _UNLIMITED:
            continue
        if (limit := size_of(element) + total - old) <= 0:
            raise InputError(f"<{tag}> cannot shrink by as much as the memory; change it first")
        set_size(element, limit)
