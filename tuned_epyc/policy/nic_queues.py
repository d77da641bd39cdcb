"""Fits a NIC's queues to its CPUs, and keeps its transmit maps and NAPI threads beside them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tuned_epyc.errors import InputError
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Device, Irq, Link, Machine, index_by_cpu
from tuned_epyc.policy import values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.settings import KernelThreads, NapiThreads, Queues, Route, TransmitMaps

_Named = TypeVar("_Named", Irq, Route)

# Only its name says which queue an IRQ serves. The first pattern that a NIC's names fit counts.
_BOTH_WAYS = (r"(?:txrx|rxtx|tx-rx|fp|comp)-?(\d+)(?:@.*)?$",)
_ANY_QUEUE = r"^(?!.*(?:async|ctrl|misc|event|mbx|mbox|mgmnt)).*-(\d+)(?:@.*)?$"
_TRANSMIT = (*_BOTH_WAYS, r"(?:tx-|output\.)(\d+)$", _ANY_QUEUE)
_RECEIVE = (*_BOTH_WAYS, r"(?:rx-|input\.)(\d+)$", _ANY_QUEUE)


def _parse_queues(text: str) -> int | str:
    if text.lower() in ("keep", "cpus"):
        return text.lower()
    try:
        return values.cpu_count(text)
    except InputError:
        raise InputError("write keep, a number of queues, or cpus for one to each CPU") from None


QUEUES = Option("queues", _parse_queues, "keep", "keep, a number, or cpus for one to each CPU")


def follow_cpus(options: Options, device: Device) -> bool:
    return options[QUEUES] == "cpus" and bool(device.links)


def fit(draft: Draft, options: Options, device: Device, allowed: CpuSet) -> Sequence[Irq]:
    """Plans the number of queues. Gives the IRQs with those of the queues in use first."""
    asked, section = options[QUEUES], options.section
    if asked == "keep" or not device.links:
        return device.irqs
    earlier = {
        own.ifindex: own.count for own in draft.previous.of(Queues) if own.section == section
    }
    for link in device.links:
        count, reason = asked, f"queues={asked}"
        if not isinstance(count, int):
            # A change restarts the link, so only an edit may cause one, and CPU hotplug may not.
            is_unedited = all(
                own.name in draft.unedited
                for own in draft.previous.sections
                if own.plugin == "epyc_partition"
            )
            count = (
                section in draft.unedited and is_unedited and earlier.get(link.ifindex)
            ) or len(allowed)
            reason = "one for each of its CPUs"
        is_exact = isinstance(asked, int)
        draft.settings.append(
            Queues(section, reason, device.address, link.name, link.ifindex, count, is_exact)
        )
    in_use = max(link.transmit_queues for link in device.links)
    receive, transmit = (_in_queue_order(device.irqs, p)[:in_use] for p in (_RECEIVE, _TRANSMIT))
    return list(dict.fromkeys([*receive, *transmit, *device.irqs]))


def refitted_devices(draft: Draft) -> set[str]:
    """Drivers keep the IRQs of unused queues, so these must be spread anew."""
    before, now = (
        {(q.address, q.ifindex, q.count) for q in own.of(Queues)} for own in (draft.previous, draft)
    )
    return {address for address, _, _ in now - before}


def plan(draft: Draft, routes: Sequence[Route]) -> None:
    by_device: dict[str, list[Route]] = defaultdict(list)
    for route in routes:
        by_device[route.device] += [] if route.managed else [route]
    for device in draft.machine.devices:
        for link in device.links if by_device.get(device.address) else ():
            own = by_device[device.address]
            own = [r for r in own if link.name in r.name] if len(device.links) > 1 else own
            if own:
                _pair_transmit_maps(draft, link, own)
            if own and link.is_threaded:
                _pair_napi_threads(draft, link, own)


def _in_queue_order(irqs: Sequence[_Named], patterns: Iterable[str]) -> list[_Named]:
    """Gives the IRQ of each queue, or nothing where the names do not tell."""
    for pattern in patterns:
        matches = ((re.search(pattern, irq.name.lower()), irq) for irq in irqs)
        numbered = [(int(match[1]), irq) for match, irq in matches if match]
        if numbered and len(dict(numbered)) == len(numbered):
            return [irq for _, irq in sorted(numbered, key=lambda pair: pair[0])]
    return []


def _by_queue(routes: Sequence[Route], patterns: Iterable[str]) -> list[CpuSet]:
    return [route.cpus for route in _in_queue_order(routes, patterns)]


def _pair_transmit_maps(draft: Draft, link: Link, routes: Sequence[Route]) -> None:
    """A link without maps spreads its flows by hash, and is left to do so."""
    earlier = (m for m in draft.previous.of(TransmitMaps) if m.ifindex == link.ifindex)
    senders = link.mapped_cpus | union(maps.senders for maps in earlier)
    if not senders or link.transmit_queues < 2:
        return
    first = routes[0]
    if not (homes := _by_queue(routes, _TRANSMIT)):
        message = f"the IRQs of {link.name} do not name their queues, so its XPS maps stay"
        draft.note(first.section, message)
        return
    # With traffic classes, several queues share each IRQ, and each class needs every sender.
    size = min(len(homes), link.transmit_queues)
    one_class = _share_senders(draft.machine, homes[:size], senders & draft.machine.cpus)
    maps = tuple(pack(one_class[queue % size]) for queue in range(link.transmit_queues))
    reason = "each packet completes near its sender"
    draft.settings.append(
        TransmitMaps(
            first.section,
            reason,
            first.device,
            link.name,
            link.ifindex,
            maps,
            senders | union(one_class),
        )
    )


def _share_senders(machine: Machine, homes: Sequence[CpuSet], senders: CpuSet) -> list[CpuSet]:
    """Each queue gets its IRQ's CPU. Other senders go to the emptiest of the nearest queues."""
    maps = [{*home} if len(home) == 1 else set() for home in homes]
    levels = (machine.cores, machine.l3s, [n.cpus for n in machine.nodes], machine.packages)
    indexes = [index_by_cpu(level) for level in (*levels, [machine.cpus])]
    nearby = [_queues_by_group(homes, index) for index in indexes]
    load = Counter({queue: len(cpus) for queue, cpus in enumerate(maps)})
    for cpu in sorted(senders - union(map(frozenset, maps))):
        choices = (queues.get(index.get(cpu, -1)) for index, queues in zip(indexes, nearby))
        queue = min(next(filter(None, choices)), key=load.__getitem__)
        maps[queue].add(cpu)
        load[queue] += 1
    return [frozenset(cpus) or home for cpus, home in zip(maps, homes)]


def _queues_by_group(homes: Sequence[CpuSet], index: Mapping[int, int]) -> dict[int, list[int]]:
    queues = defaultdict(list)
    for queue, home in enumerate(homes):
        for group in {index[cpu] for cpu in home if cpu in index}:
            queues[group].append(queue)
    return dict(queues)


def _pair_napi_threads(draft: Draft, link: Link, routes: Sequence[Route]) -> None:
    first, layout = routes[0], draft.layout
    homes = _by_queue(routes, _RECEIVE) or [union(route.cpus for route in routes)]
    if any(
        layout.is_closed(pool) and layout.owned_by(pool) & union(homes) for pool in layout.pools
    ):
        message = (
            "confine and balance=off keep kernel threads out of a pool; turn threaded off for it"
        )
        draft.note(
            first.section, f"the NAPI threads of {link.name} stay on housekeeping: {message}"
        )
        return
    reason = "they follow their IRQs"
    draft.settings = [
        replace(own, except_napi_of=(*own.except_napi_of, link.name))
        if isinstance(own, KernelThreads)
        else own
        for own in draft.settings
    ]
    draft.settings.append(
        NapiThreads(first.section, reason, first.device, link.name, tuple(map(pack, homes)))
    )
