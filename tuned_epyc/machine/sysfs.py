"""Reads CPUs, caches and nodes from sysfs, with one read for each set of CPUs."""

from __future__ import annotations

import re
from collections.abc import Callable

from tuned_epyc.errors import InputError
from tuned_epyc.machine import cpuset, memory
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.model import Machine, Node, Processor, assemble
from tuned_epyc.machine.tree import CPU_FOLDER, NODE_FOLDER, Tree


def read_topology(tree: Tree) -> Machine:
    """The machine without its devices."""
    online = online_cpus(tree)
    if not online:
        raise InputError(f"found no CPUs in {tree.path(CPU_FOLDER)}")

    def sharing(name: str) -> list[CpuSet]:
        return _groups(online, lambda cpu: _cpus(tree, f"{CPU_FOLDER}/cpu{cpu}/{name}"))

    packages = sharing("topology/core_siblings")
    cores = sharing("topology/thread_siblings")
    first = f"{CPU_FOLDER}/cpu{min(online)}"
    dies = sharing("topology/die_cpus") if tree.exists(f"{first}/topology/die_cpus") else []
    # Cache ids repeat and have gaps, so an L3 is known by who shares it.
    l3s = [
        cpus
        for index in tree.numbered(f"{first}/cache", "index")
        if tree.get(f"{first}/cache/index{index}/level") == "3"
        for cpus in sharing(f"cache/index{index}/shared_cpu")
    ]
    nodes = _nodes(tree, online)
    sets = [*packages, *(node.cpus for node in nodes), *dies, *l3s, *cores]
    machine = assemble(_logical_order(online, sets), packages, l3s, cores, nodes, _processor(tree))
    return machine._replace(dies=tuple(dies))


def online_cpus(tree: Tree) -> CpuSet:
    return tree.cpus(f"{CPU_FOLDER}/online") or frozenset(
        cpu
        for cpu in tree.numbered(CPU_FOLDER, "cpu")
        if tree.exists(f"{CPU_FOLDER}/cpu{cpu}/topology")
        and tree.get(f"{CPU_FOLDER}/cpu{cpu}/online") != "0"
    )


def offline_cpus(tree: Tree) -> CpuSet:
    return tree.cpus(f"{CPU_FOLDER}/present") - online_cpus(tree)


def _cpus(tree: Tree, stem: str) -> CpuSet:
    """Old kernels have only the mask."""
    return tree.cpus(f"{stem}_list") or cpuset.parse_mask(tree.get(f"{stem}_map") or tree.get(stem))


def _groups(online: CpuSet, group_of: Callable[[int], CpuSet]) -> list[CpuSet]:
    groups: list[CpuSet] = []
    seen: set[int] = set()
    for cpu in sorted(online):
        if cpu not in seen and (group := group_of(cpu)):
            groups.append(group)
            seen |= group
    return groups


def _logical_order(online: CpuSet, sets: list[CpuSet]) -> list[int]:
    """Orders the CPUs as hwloc does: from the largest set inwards, each by its lowest CPU."""
    ancestry: dict[int, list[int]] = {cpu: [] for cpu in online}
    for cpus in sorted({cpus & online for cpus in sets} - {cpuset.NO_CPUS}, key=len, reverse=True):
        lowest = min(cpus)
        for cpu in cpus:
            ancestry[cpu].append(lowest)
    return sorted(online, key=lambda cpu: [*ancestry[cpu], cpu])


def _nodes(tree: Tree, online: CpuSet) -> list[Node]:
    ids = tree.numbered(NODE_FOLDER, "node")
    nodes = []
    for node in ids or [0]:
        folder = f"{NODE_FOLDER}/node{node}"
        cpus = tree.cpus(f"{folder}/cpulist") or cpuset.parse_mask(tree.get(f"{folder}/cpumap"))
        sizes = memory.page_sizes(tree, node)
        nodes.append(
            Node(
                id=node,
                cpus=cpus if ids else online,
                memory=memory.meminfo(tree, node).get("MemTotal"),
                hugepages={size: memory.persistent_pages(tree, node, size) for size in sizes},
                distances=dict(zip(ids, map(int, tree.get(f"{folder}/distance").split()))),
            )
        )
    return nodes


def _processor(tree: Tree) -> Processor:
    if not tree.exists("/proc/cpuinfo"):
        return Processor()
    # The whole file is slow to make on a large machine, and its start says enough.
    with open(tree.path("/proc/cpuinfo"), errors="replace") as file:
        first = file.read(1024).partition("\n\n")[0]
    info = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", first))
    return Processor(
        name=info.get("model name", "").strip(),
        vendor=info.get("vendor_id", ""),
        family=int(info.get("cpu family", 0)),
        model=int(info.get("model", 0)),
    )
