"""Reads who runs on the host, where, and with how much memory on each node."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tuned_epyc.host import cgroups
from tuned_epyc.host.cgroups import Group
from tuned_epyc.machine.tree import Tree

_PROXMOX = {"qemu.slice": "VM", "lxc": "container"}
_VM = re.compile(r"machine-qemu\\x2d\d+\\x2d(.+)\.scope")
_CONTAINER = re.compile(
    r"(docker|libpod|crio|cri-containerd)-([0-9a-f]{12})[0-9a-f]*\.scope|lxc\.payload\.(.+)"
)


class Workload(NamedTuple):
    kind: str  # "unit", "container" or "VM".
    name: str
    folder: str
    groups: list[Group]  # Those of its cgroups that have threads.

    def __str__(self) -> str:
        return self.name if self.kind == "unit" else f"the {self.kind} {self.name}"


def workloads(tree: Tree) -> list[Workload]:
    found = defaultdict(list)
    for group in cgroups.walk(tree):
        if group.folder != cgroups.ROOT and tree.get(f"{group.folder}/cgroup.threads"):
            found[_owner(group.folder)].append(group)
    return [Workload(*owner, groups) for owner, groups in sorted(found.items())]


def name_of(folder: str) -> str:
    """Names the unit, container or VM that a cgroup belongs to."""
    return str(Workload(*_owner(folder), []))


def _owner(folder: str) -> tuple[str, str, str]:
    """A container may lie inside a user's service, so it outranks the first unit."""
    parts = folder.removeprefix(f"{cgroups.ROOT}/").split("/")
    folders = ["/".join([cgroups.ROOT, *parts[: depth + 1]]) for depth in range(len(parts))]
    if parts[0] in _PROXMOX and len(parts) > 1:
        return _PROXMOX[parts[0]], parts[1].removesuffix(".scope"), folders[1]
    for part, own in zip(parts, folders):
        if vm := _VM.fullmatch(part):
            return "VM", vm[1].replace("\\x2d", "-"), own
        if container := _CONTAINER.fullmatch(part):
            return "container", container[3] or f"{container[1]}-{container[2]}", own
    depth = next((n for n, part in enumerate(parts) if not part.endswith(".slice")), -1)
    return "unit", parts[depth], folders[depth]


def memory_by_node(tree: Tree, workload: Workload) -> Counter[int]:
    """It leaves out the page cache, which is shared and comes back wherever it is needed."""
    memory = Counter[int]()
    stat = tree.get(f"{workload.folder}/memory.numa_stat")
    for node, size in re.findall(
        r"N(\d+)=(\d+)", " ".join(re.findall(r"(?m)^(?:anon|shmem) .*", stat))
    ):
        memory[int(node)] += int(size)
    huge = Counter[int]()  # The cgroup does not count these, and its processes share them.
    for group in workload.groups if _are_hugepages_used(tree) else ():
        for pid in tree.get(f"{group.folder}/cgroup.procs").split():
            if re.search(r"HugetlbPages:\s+[1-9]", tree.get(f"/proc/{pid}/status")):
                maps = tree.get(f"/proc/{pid}/numa_maps").splitlines()
                huge |= mapped_by_node(line for line in maps if " huge " in line)
    return memory + huge


def _are_hugepages_used(tree: Tree) -> bool:
    return not re.search(r"Hugetlb:\s+0 kB", tree.get("/proc/meminfo"))


def memory_counters(tree: Tree) -> Counter[str]:
    pairs = (line.split() for line in tree.get("/proc/vmstat").splitlines())
    return Counter({name: int(value) for name, value in pairs})


def cpu_times(tree: Tree) -> Counter[str]:
    """Gives clock ticks under keys such as "busy 3", "idle 3" and "interrupts 3"."""
    times = Counter[str]()
    for cpu, fields in re.findall(r"(?m)^cpu(\d+) (.*)$", tree.get("/proc/stat")):
        user, nice, system, idle, waiting, irq, softirq = map(int, fields.split()[:7])
        times[f"interrupts {cpu}"], times[f"idle {cpu}"] = irq + softirq, idle + waiting
        times[f"busy {cpu}"] = user + nice + system + irq + softirq
    return times


def share_of_time(times: Counter[str], kind: str, cpus: Collection[int]) -> float:
    busy, idle, part = (sum(times[f"{k} {cpu}"] for cpu in cpus) for k in ("busy", "idle", kind))
    return part / (busy + idle) if part else 0


def mapped_by_node(numa_maps: Iterable[str]) -> Counter[int]:
    """It leaves out what was interleaved on purpose."""
    memory = Counter[int]()
    for line in numa_maps:
        page = re.search(r"kernelpagesize_kB=(\d+)", line)
        if page and " interleave" not in line:
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                memory[int(node)] += int(pages) * int(page[1]) << 10
    return memory
