"""epyc_irq: which CPU each device interrupt goes to."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from tuned_epyc.errors import (
    ConflictError,
    FitError,
    InputError,
    WaitingError,
    counted,
    quote,
    some,
)
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Device, Machine
from tuned_epyc.policy import nic_queues, selectors, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.selectors import Selector
from tuned_epyc.policy.settings import Route, SuspendedIrqbalance
from tuned_epyc.policy.spreading import VECTORS_PER_CPU, Spreader

MAX_PATTERNS = 256
MAX_QUEUES_A_CPU = 8

# Thousands of routes share a few large sets.
_is_subset = lru_cache(maxsize=64)(frozenset.issubset)


@dataclass(frozen=True)
class Match:
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    optional: tuple[str, ...] = ()  # These may find nothing.

    @property
    def named(self) -> list[str]:
        return [pattern for pattern in self.include if pattern != "*"]

    def takes(self, device: Device) -> bool:
        # A guest's or DPDK's device is placed by its owner.
        is_vfio = any("vfio" in driver for driver in device.drivers)
        return any(_fits(device, p) for p in (self.named if is_vfio else self.include)) and not any(
            _fits(device, pattern) for pattern in self.exclude
        )


def _fits(device: Device, pattern: str) -> bool:
    return fnmatchcase(device.address, pattern.lower()) or any(
        fnmatchcase(name, pattern) for name in (device.address, *device.names, *device.drivers)
    )


def _parse_match(text: str) -> Match:
    words = re.findall(r"([!?]?) ?((?:\[[^\] ]{1,64}\]|[^ ,!])+)", text)
    if not 0 < len(words) <= MAX_PATTERNS or any(word.count("*") > 4 for _, word in words):
        raise InputError(f"write 1 to {MAX_PATTERNS} globs, such as eth* !eth0, of up to 4 stars")
    patterns = [(mark, selectors.pci_address(word) or word) for mark, word in words]
    include, exclude, optional = (
        tuple(pattern for mark, pattern in patterns if mark in marks)
        for marks in (("", "?"), ("!",), ("?",))
    )
    return Match(include or ("*",), exclude, optional)


def _parse_cpus(text: str) -> Selector | str:
    return text.lower() if text.lower() in ("auto", "none") else selectors.parse(text)


def _parse_node(text: str) -> int | str:
    if text.isdecimal():
        return values.whole_number(text)
    if text.lower() not in ("device", "any"):
        raise InputError("write device, any or a node's number")
    return text.lower()


MATCH = Option(
    "match",
    _parse_match,
    "*",
    "Globs of names, drivers and PCI addresses; ! excludes, ? may be missing",
)
CPUS = Option("cpus", _parse_cpus, "auto", "A selector, auto, or none for hands off")
NODE = Option("node", _parse_node, "device", "device, any or a node's number")
SPREAD = Option("spread", values.one_of("core", "none"), "core", "core: one CPU a queue; none: all")
OPTIONS = (MATCH, CPUS, NODE, SPREAD, nic_queues.QUEUES)


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    routes: list[Route] = []
    routing = []
    unowned = {device.address: device for device in draft.machine.devices}
    for options in sorted(sections, key=_precedence):
        match = _with_renamed_devices(draft, options.section, options[MATCH])
        devices = [device for device in unowned.values() if match.takes(device)]
        with draft.reporting(options.section):
            if options[CPUS] == "none" and options[nic_queues.QUEUES] != "keep":
                raise ConflictError("queues needs IRQs to follow; remove it, or cpus=none")
            if options[CPUS] != "none":
                routes += _unplaced_routes(draft, options, devices)
                routing.append(options.section)
            for device in devices:  # A section that fails leaves them to the next.
                del unowned[device.address]
    if routing:
        draft.settings.append(SuspendedIrqbalance(routing[0], "it would move the routed IRQs"))
    routes = _place(draft, routes)
    draft.settings += routes
    nic_queues.plan(draft, routes)


def _precedence(options: Options) -> tuple[bool, bool]:
    """Each device goes to the first section that matches it.

    Catch-all sections come last, and the base profile's [epyc_irq] last of all.
    """
    return "*" in options[MATCH].include, options.section == "epyc_irq"


def _with_renamed_devices(draft: Draft, section: str, match: Match) -> Match:
    """A glob that finds nothing stands for the devices that it last found."""
    devices, earlier, absent = draft.machine.devices, draft.previous.last_found, []
    for pattern in (*match.named, *match.exclude):
        found = [device.address for device in devices if _fits(device, pattern)]
        draft.last_found[pattern] = found or [*earlier.get(pattern, ())]
        absent += [] if found else [pattern]
    # One profile may exclude a device that only some machines of a fleet have. But where such
    # an exclusion takes the place of one that had found its device, it is a slip.
    old = (s.options.get("match", "") for s in draft.previous.sections if s.name == section)
    dropped = {p for text in old for p in _exclusions(text) if p not in match.exclude}
    has_lost_one = any(earlier.get(pattern) for pattern in dropped)
    for pattern in (pattern for pattern in absent if pattern not in match.optional):
        if pattern in match.named or (has_lost_one and pattern not in earlier):
            draft.problem(section, WaitingError(_no_device(devices, pattern), pattern))
        else:
            draft.note(section, _no_device(devices, pattern))
    return Match(
        *(
            (*patterns, *(a for p in patterns if p in absent for a in draft.last_found[p]))
            for patterns in (match.include, match.exclude)
        )
    )


def _exclusions(text: str) -> tuple[str, ...]:
    with contextlib.suppress(InputError):
        return (MATCH.read("match", text) or Match((), ())).exclude
    return ()


def _no_device(devices: Sequence[Device], pattern: str) -> str:
    if selectors.is_only_in_hwloc(pattern):
        return f"match: {quote(pattern)}: only lstopo knows such names; write its PCI address"
    names = some(sorted({name for device in devices for name in device.names}), 24)
    return f"match: {quote(pattern)} finds no device; this machine has {names}"


def _earlier_routes(draft: Draft, options: Options) -> list[Route]:
    return [route for route in draft.previous.of(Route) if route.section == options.section]


def _section_cpus(draft: Draft, options: Options) -> CpuSet:
    """While its CPUs or their device are away, a section's IRQs stay, or go where auto would."""
    online, layout, selector = draft.machine.cpus, draft.layout, options[CPUS]
    auto = (layout.housekeeping & online if layout.pools else None) or online
    try:
        return draft.select("cpus", selector) if isinstance(selector, Selector) else auto
    except FitError as error:
        if not (earlier := _earlier_routes(draft, options)):
            raise
        draft.problem(options.section, error)
        return earlier[0].fallback & online or auto


def _unplaced_routes(draft: Draft, options: Options, devices: list[Device]) -> list[Route]:
    machine, cpus = draft.machine, _section_cpus(draft, options)
    node, spread = options[NODE], options[SPREAD] == "core"
    if isinstance(node, int) and node not in machine.node_by_id:
        raise FitError(f"node: there is no node {node}; there are {some(machine.node_by_id)}")
    targets: dict[int | None, tuple[CpuSet, str]] = {}
    is_on_housekeeping = options[CPUS] == "auto" and bool(draft.layout.pools)
    routes = []
    for device in devices:
        home = node if isinstance(node, int) else device.node if node == "device" else None
        if home not in targets:
            targets[home] = _target(machine, cpus, home)
        allowed, reason = targets[home]
        if is_on_housekeeping and node == "device" and not nic_queues.follow_cpus(options, device):
            allowed, reason = _widened_if_crowded(machine, device, cpus, allowed) or targets[home]
        irqs = nic_queues.fit(draft, options, device, allowed)
        routes += [
            Route(
                options.section,
                reason,
                device=device.address,
                device_name=device.names[0] if device.names else device.address,
                vector=irq.vector,
                irq=irq.number,
                name=irq.name,
                cpus=allowed,
                allowed=allowed,
                fallback=cpus,
                spread=spread,
                managed=irq.managed,
            )
            for irq in irqs
        ]
    return routes


def _target(machine: Machine, cpus: CpuSet, home: int | None) -> tuple[CpuSet, str]:
    if home is not None:
        nearest = machine.nearest(home, (node for node in machine.nodes if node.cpus & cpus))
        if nearest:
            why = "" if nearest.id == home else f", the nearest to node {home}"
            return cpus & nearest.cpus, f"on node {nearest.id}{why}"
    return cpus, "on any node"


def _widened_if_crowded(
    machine: Machine, device: Device, housekeeping: CpuSet, allowed: CpuSet
) -> tuple[CpuSet, str] | None:
    """Gives a large NIC its socket's housekeeping, where its node has too little."""
    if sum(not irq.managed for irq in device.irqs) <= MAX_QUEUES_A_CPU * len(allowed):
        return None
    wider = housekeeping & union(package for package in machine.packages if package & allowed)
    return (wider, "on its socket: its node has too few CPUs") if wider != allowed else None


def _place(draft: Draft, routes: list[Route]) -> list[Route]:
    """Routes that still hold stay where they are, so a new device moves no other."""
    refitted = nic_queues.refitted_devices(draft)
    previous = {route.key: route for route in draft.previous.of(Route)}
    spreader = Spreader(draft.machine)
    placed = {}
    waiting: dict[str, list[Route]] = {}
    for route in routes:
        old = previous.get(route.key)
        # What the last write showed of it holds for as long as it keeps its number.
        learned = old if old and old.irq == route.irq else route
        if route.managed or learned.managed:
            placed[route.key] = replace(route, managed=True)
        elif old and route.device not in refitted and _still_holds(old, route):
            placed[route.key] = replace(route, cpus=old.cpus, pending_at=learned.pending_at)
            if route.spread:
                spreader.count(route.device, min(old.cpus))
        else:
            waiting.setdefault(route.device, []).append(route)
    # Devices that have a node go first. The others fill the gaps.
    queues = sorted(waiting.values(), key=lambda queue: len(queue[0].allowed))
    overflow = [_take(spreader, queue, queue[0].allowed, placed) for queue in queues]
    for queue in filter(None, overflow):
        _spill(draft, spreader, queue, placed)
    return [placed[route.key] for route in routes if route.key in placed]


def _take(
    spreader: Spreader, queue: list[Route], cpus: CpuSet, placed: dict[str, Route]
) -> list[Route]:
    """Places one device's routes on these CPUs. Returns those that did not fit."""
    taken = spreader.take(queue[0].device, cpus, len(queue))
    for route, cpu in zip(queue, taken):
        placed[route.key] = replace(route, cpus=frozenset([cpu]) if route.spread else cpus)
    return queue[len(taken) :]


def _spill(draft: Draft, spreader: Spreader, queue: list[Route], placed: dict[str, Route]) -> None:
    """A far housekeeping CPU is better than leaving an IRQ on a pool."""
    machine, first = draft.machine, queue[0]
    home = machine.node_by_id.get(machine.node_of.get(min(first.allowed), -1), machine.nodes[0])
    left = queue
    for node in sorted(machine.nodes, key=lambda node: home.distance(node.id)):
        if left and (cpus := node.cpus & first.fallback):
            left = _take(spreader, left, cpus, placed)
    full = f"at {VECTORS_PER_CPU} a CPU; allow more CPUs, or use fewer queues"
    if moved := len(queue) - len(left):
        irqs = f"{counted(moved, 'IRQ')} of {first.device_name}"
        draft.note(
            first.section, f"{irqs} go to other nodes: CPUs {pack(first.allowed)} are full, {full}"
        )
    if left:
        irqs = f"{counted(len(left), 'IRQ')} of {first.device_name} ({some(r.irq for r in left)})"
        message = f"{irqs} did not fit on CPUs {pack(first.fallback)}, {full}"
        draft.problem(first.section, FitError(message))


def _still_holds(old: Route, new: Route) -> bool:
    """More CPUs to choose from are a reason to spread anew. Fewer are not."""
    if old.managed or old.spread != new.spread or not _is_subset(new.allowed, old.allowed):
        return False
    had_spilled = not _is_subset(old.cpus, old.allowed)
    return _is_subset(old.cpus, new.fallback if had_spilled else new.allowed)
