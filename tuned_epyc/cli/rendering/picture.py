"""Draws a machine, with one character for each core."""

from __future__ import annotations

import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, groupby
from typing import NamedTuple

from tuned_epyc.cli.rendering.text import (
    BLUE,
    BOLD,
    CYAN,
    GREEN,
    MAGENTA,
    YELLOW,
    flow,
    paint,
    wrap,
)
from tuned_epyc.errors import counted
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Domain, Machine, Node, index_by_cpu
from tuned_epyc.policy.values import format_size

_CORES_IN_A_CELL = 32
_MOST_NAMES = 8


class _Mark(NamedTuple):
    letter: str
    colour: str
    meaning: str


_PLAIN = _Mark(".", "", "a core")
_SPLIT = _Mark("/", "", "a core whose threads have different roles")


def draw(machine: Machine, roles: Mapping[str, CpuSet]) -> str:
    marks = _marks(roles)
    mark_of = {cpu: marks[role] for role, cpus in roles.items() for cpu in cpus}
    cores = {}
    for core in machine.cores:
        own = {mark_of.get(cpu, _PLAIN) for cpu in core}
        cores[core] = own.pop() if len(own) == 1 else _SPLIT
    used = set(cores.values())
    legend = [*marks.values(), *(mark for mark in (_SPLIT, _PLAIN) if mark in used)]
    lines = [*_heading(machine), "", *_body(machine, cores), ""]
    return "\n".join(lines + [wrap(m.meaning, f"{m.letter} ", m.colour) for m in legend])


def _marks(roles: Mapping[str, CpuSet]) -> dict[str, _Mark]:
    fixed = {"housekeeping": ("H", YELLOW), "pool:isolated": ("#", GREEN)}
    others = zip(cycle(string.ascii_lowercase), cycle((CYAN, MAGENTA, BLUE)))
    return {
        role: _Mark(*(fixed.get(role) or next(others)), f"{role}: CPUs {pack(cpus)}")
        for role, cpus in roles.items()
    }


def _heading(machine: Machine) -> Iterator[str]:
    name = machine.processor.name or "Unknown processor"
    if found := zen.generation(machine.processor):
        name += ": " + ", ".join(
            filter(None, [found.codename, f"Zen {found.zen}", f"-march={found.march}"])
        )
    yield paint(wrap(name), BOLD)
    mode = zen.numa_mode(machine)
    counts = [
        counted(len(machine.packages), "socket"),
        counted(len(machine.nodes), "node") + (f" ({mode})" if mode else ""),
        counted(len(machine.l3s), "L3 domain"),
        counted(len(machine.cores), "core"),
        counted(len(machine.cpus), "CPU"),
    ]
    yield wrap(", ".join(counts))
    for warning in machine.warnings:
        yield wrap(warning, "warning: ", YELLOW)


def _body(machine: Machine, cores: Mapping[CpuSet, _Mark]) -> Iterator[str]:
    by_node: dict[int | None, list[Domain]] = defaultdict(list)
    for domain in machine.domains:
        by_node[domain.node].append(domain)
    names: dict[int | None, list[str]] = defaultdict(list)
    cards: dict[int | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for device in machine.devices:
        home = device.node if len(machine.nodes) > 1 else machine.nodes[0].id
        if device.kind == "gpu":
            cards[home]["GPUs"].append(f"gpu:{machine.gpus.index(device)} ({device.address})")
        elif device.kind == "infiniband":
            cards[home]["InfiniBand"].append(" ".join(device.names) or device.address)
        else:
            names[home] += device.names
    l3_of, last_heading = index_by_cpu(machine.l3s), ""
    for node in [*by_node, *(node.id for node in machine.nodes if node.id not in by_node)]:
        packages = pack(frozenset(domain.package for domain in by_node[node]))
        heading = f"package:{packages}" if packages else "without CPUs"
        if heading != last_heading:
            yield paint(last_heading := heading, BOLD)
        yield "  in no node" if node is None else _node_line(machine.node_by_id[node])
        if by_node[node]:
            cells = (
                cell for d in by_node[node] for cell in _cells(d, l3_of, len(machine.l3s), cores)
            )
            yield flow(cells, "    ")
        for kind, own in sorted(cards[node].items()) if node is not None else ():
            yield wrap(", ".join(own), f"    {kind}: ")
        if node is not None and names[node]:
            yield wrap(_device_list(names[node]), "    devices: ")
    for kind, own in sorted(cards[None].items()):
        yield wrap(", ".join(own), f"{kind} in no node: ")
    if names[None]:
        yield wrap(_device_list(names[None]), "devices in no node: ")


def _node_line(node: Node) -> str:
    parts = (
        [] if node.memory is None else [format_size(node.memory) if node.memory else "no memory"]
    )
    parts += [f"{n} x {format_size(size)} pages" for size, n in sorted(node.hugepages.items()) if n]
    parts += [f"CPUs {pack(node.cpus)}"] if node.cpus else []
    return wrap(", ".join(parts), f"  numa:{node.id}  ")


def _cells(
    domain: Domain, l3_of: Mapping[int, int], l3_count: int, cores: Mapping[CpuSet, _Mark]
) -> Iterator[tuple[str, int]]:
    l3 = l3_of.get(min(domain.cpus))
    label = "no L3 " if l3 is None else f"l3:{l3}".ljust(len(f"l3:{l3_count - 1} "))
    for start in range(0, len(domain.cores), _CORES_IN_A_CELL):
        marks = [cores[core] for core in domain.cores[start : start + _CORES_IN_A_CELL]]
        drawn = "".join(paint(m.letter * len(list(run)), m.colour) for m, run in groupby(marks))
        yield f"{label}[{drawn}]  ", len(label) + len(marks) + 4


def _device_list(names: Sequence[str]) -> str:
    """Many of a kind, such as a shelf of disks, become a glob with a count."""
    names = sorted(set(names))
    if len(names) <= _MOST_NAMES:
        return " ".join(names)
    kinds = (list(own) for _, own in groupby(names, key=lambda name: re.split("[0-9]", name)[0]))
    words = (
        " ".join(own) if len(own) <= 4 else f"{re.split('[0-9]', own[0])[0]}*({len(own)})"
        for own in kinds
    )
    return " ".join(words)
