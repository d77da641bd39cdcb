"""Reads the cgroup v2 tree."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator
from typing import NamedTuple

from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.settings import POOLS_SLICE, is_pool_slice

ROOT = "/sys/fs/cgroup"
POOLS = f"{ROOT}/{POOLS_SLICE}"


class Group(NamedTuple):
    folder: str
    cpus: CpuSet  # What its threads may use.


def has_slices(host: Host) -> bool:
    return Systemd(host).is_running and "cpuset" in host.get(f"{ROOT}/cgroup.controllers").split()


def folder_of(unit: str) -> str:
    """Gives the cgroup of a top-level unit or a pool."""
    return f"{POOLS if is_pool_slice(unit) else ROOT}/{unit}"


def is_populated(tree: Tree, folder: str) -> bool:
    return "populated 1" in tree.get(f"{folder}/cgroup.events")


def children(tree: Tree, folder: str) -> list[str]:
    try:
        with os.scandir(tree.path(folder)) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())
    except OSError:
        return []


def slices(tree: Tree, folder: str) -> list[str]:
    return [name for name in children(tree, folder) if name.endswith(".slice")]


def busy_pool_slices(tree: Tree) -> list[str]:
    return [name for name in slices(tree, POOLS) if is_populated(tree, folder_of(name))]


def service_folders(tree: Tree, folder: str = ROOT) -> dict[str, str]:
    """Says where each running service is. After a change, its Slice= does not tell."""
    found = {}
    for name in children(tree, folder):
        if name.endswith(".slice"):
            found.update(service_folders(tree, f"{folder}/{name}"))
        elif name.endswith(".service") and is_populated(tree, f"{folder}/{name}"):
            found[name.removeprefix("_")] = f"{folder}/{name}"  # systemd escapes a few names.
    return found


def walk(tree: Tree, skip: Container[str] = (), start: str = ROOT) -> Iterator[Group]:
    """Gives every cgroup that has threads in or below it."""
    above, inherited = start, frozenset[int]()
    while not inherited and above != ROOT:  # Only some cgroups have a cpuset of their own.
        above = os.path.dirname(above)
        inherited = tree.cpus(f"{above}/cpuset.cpus.effective")
    pending = [Group(start, inherited)]
    while pending:
        folder, inherited = pending.pop()
        cpus = tree.cpus(f"{folder}/cpuset.cpus.effective") or inherited
        yield Group(folder, cpus)
        below = (f"{folder}/{name}" for name in children(tree, folder))
        pending += [
            Group(sub, cpus) for sub in below if sub not in skip and is_populated(tree, sub)
        ]


def affinities(host: Host, group: Group, *, pinned: bool = False) -> Iterator[tuple[int, CpuSet]]:
    """Gives the CPUs of each thread, or only of those that have fewer than the group."""
    for thread in map(int, host.get(f"{group.folder}/cgroup.threads").split()):
        try:
            cpus = host.affinity(thread)
        except ProcessLookupError:
            continue
        if not pinned or cpus != group.cpus:
            yield thread, frozenset(cpus)
