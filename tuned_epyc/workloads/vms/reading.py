"""Reads from a domain's XML what it needs of a host, and what it holds there."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.policy import values
from tuned_epyc.policy.settings import is_own_slice
from tuned_epyc.workloads.vms.elements import integer, numbers, parse_numbers, size_of, text_of
from tuned_epyc.workloads.vms.model import LIBVIRT_SLICE, ORDINARY, Bank, Claim, Demand, GuestCell

_USUAL_PAGE = 2 << 20
# A file or the processor backs these, not the host's memory.
_WITHOUT_HOST_MEMORY = ("nvdimm", "virtio-pmem", "sgx-epc", "egm")


def name_of(domain: Element) -> str:
    return text_of(domain.find("name"))


def vcpu_count(domain: Element) -> int:
    """It is 0 where the domain does not say. libvirt then gives it one."""
    try:
        return values.cpu_count(text) if (text := text_of(domain.find("vcpu"))) else 0
    except InputError as error:
        raise error.about(f"<vcpu> is {quote(text)}") from None


def cells_of(domain: Element) -> list[Element]:
    """They come in the order of their ids."""
    cells = domain.findall("cpu/numa/cell")
    by_id = {integer(cell.get("id", str(n)), "a cell's id"): cell for n, cell in enumerate(cells)}
    if sorted(by_id) != [*range(len(cells))]:
        raise InputError("the ids of its <cell> elements must count up from 0")
    return [by_id[number] for number in sorted(by_id)]


def cell_of_device(device: Element) -> int:
    return integer(text_of(device.find("target/node")) or "0", "a memory device's <node>")


def device_memory(domain: Element) -> int:
    return sum(size_of(device.find("target/size")) for device in domain.findall("devices/memory"))


def own_memory(domain: Element) -> int:
    """libvirt counts the memory devices in <memory>, and lets cells outrank that."""
    in_cells = sum(size_of(cell, "memory") for cell in cells_of(domain))
    return in_cells or max(0, size_of(domain.find("memory")) - device_memory(domain))


def slice_of(domain: Element) -> str:
    """libvirt turns the partition /epyc/db into epyc-db.slice."""
    partition = text_of(domain.find("resource/partition")).strip("/") or "machine"
    return partition.replace("/", "-") + ".slice"


def home_slice_of(domain: Element) -> str:
    """Gives the top-level slice that it runs below when it joins none of ours."""
    top = slice_of(domain).removesuffix(".slice").partition("-")[0] + ".slice"
    return LIBVIRT_SLICE if is_own_slice(top) else top


def io_thread_ids(domain: Element) -> list[int]:
    """Threads beyond those that are listed get the lowest ids that are free."""
    listed = domain.findall("iothreadids/iothread")
    ids = {integer(thread.get("id", ""), "an I/O thread's id") for thread in listed}
    text = text_of(domain.find("iothreads")) or "0"
    try:
        count = values.whole_number(text, most=8192)
    except InputError as error:
        raise error.about(f"<iothreads> is {quote(text)}") from None
    unlisted = [n for n in range(1, count + 1) if n not in ids][: max(0, count - len(ids))]
    return sorted({*ids, *unlisted})


def vcpu_pins(domain: Element) -> dict[int, CpuSet]:
    pins = domain.findall("cputune/vcpupin")
    return {integer(p.get("vcpu", ""), "a <vcpupin>'s vcpu"): numbers(p, "cpuset") for p in pins}


def claim_of(domain: Element, default_page: int = 0, *, is_running: bool = False) -> Claim:
    """default_page is the host's default hugepage size, where it is known."""
    pins, count = vcpu_pins(domain), vcpu_count(domain) or 1
    # A thread with no pin of its own gets the cpuset of <vcpu>.
    shared = numbers(domain.find("vcpu"), "cpuset")
    cpus = union(pins.values()) | (NO_CPUS if pins.keys() >= {*range(count)} else shared)
    emulator = numbers(domain.find("cputune/emulatorpin"), "cpuset") or shared
    io = [numbers(pin, "cpuset") for pin in domain.findall("cputune/iothreadpin")]
    helpers = emulator | union(io) | (shared if len(io) < len(io_thread_ids(domain)) else NO_CPUS)
    banks = tuple(bank for cell in _banks(domain, default_page) for bank in cell)
    return Claim(name_of(domain), cpus, helpers, banks, is_running, slice_of(domain))


def demand_of(domain: Element, default_page: int = 0) -> Demand:
    cells, count, pins = cells_of(domain), vcpu_count(domain) or 1, vcpu_pins(domain)
    vcpus = [numbers(cell, "cpus") for cell in cells] or [NO_CPUS]
    if sum(map(len, vcpus)) != len(union(vcpus)) or max(union(vcpus), default=0) >= count:
        listed = "; ".join(map(pack, vcpus))
        raise InputError(f"its cells have the vCPUs {listed}; give each of its {count} to one")
    vcpus[0] |= frozenset(range(count)) - union(vcpus)  # libvirt does the same.
    is_pinned = all(len(pins.get(vcpu, ())) == 1 for vcpu in range(count))
    schedulers = {sched.get("scheduler") for sched in domain.findall("cputune/vcpusched")}
    details = ("cpu/numa/cell/cache", "cpu/numa/interconnects", "devices/memory")
    return Demand(
        name_of(domain),
        tuple(
            GuestCell(tuple(sorted(own)), banks)
            for own, banks in zip(vcpus, _banks(domain, default_page))
        ),
        may_split=len(cells) < 2 and all(domain.find(path) is None for path in details),
        is_realtime=bool(schedulers & {"fifo", "rr"}),
        pins=tuple(min(pins[vcpu]) for vcpu in range(count)) if is_pinned else (),
        emulator=numbers(domain.find("cputune/emulatorpin"), "cpuset"),
        home_slice=home_slice_of(domain),
    )


def page_size_of(domain: Element, cell: int, default_page: int = 0) -> int | None:
    """A <page> without a nodeset is for every cell that no other names."""
    if domain.find("memoryBacking/hugepages") is None:
        return None
    pages = domain.findall("memoryBacking/hugepages/page")
    named = [page for page in pages if cell in numbers(page, "nodeset")]
    for page in (*named, *(page for page in pages if not numbers(page, "nodeset"))):
        return _huge(size_of(page, "size"))
    return ORDINARY if pages else default_page or _USUAL_PAGE


def _banks(domain: Element, default_page: int) -> Iterator[tuple[Bank, ...]]:
    amounts = [size_of(cell, "memory") for cell in cells_of(domain)] or [own_memory(domain)]
    bindings = {node.get("cellid", "").strip(): node for node in domain.findall("numatune/memnode")}
    devices = domain.findall("devices/memory")
    if any(cell_of_device(device) >= len(amounts) for device in devices):
        raise InputError("a <memory> device names a cell that the domain does not have")
    for cell, amount in enumerate(amounts):
        page_size = page_size_of(domain, cell, default_page)
        nodes = numbers(bindings.get(str(cell), domain.find("numatune/memory")), "nodeset")
        banks = [Bank(amount, page_size, nodes)]
        for device in devices:
            if cell_of_device(device) == cell and device.get("model") not in _WITHOUT_HOST_MEMORY:
                own_size = size_of(device.find("source/pagesize"))
                own_nodes = parse_numbers(text_of(device.find("source/nodemask")))
                size = _huge(own_size) if own_size else page_size
                banks.append(Bank(size_of(device.find("target/size")), size, own_nodes or nodes))
        yield tuple(banks)


def _huge(page_size: int) -> int:
    return page_size if page_size > 4096 else ORDINARY
