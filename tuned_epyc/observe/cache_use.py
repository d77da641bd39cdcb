"""Reads each pool's use of its L3s and of memory bandwidth from resctrl's counters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tuned_epyc.host import resctrl
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, union
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import Unwatched


class Counters(NamedTuple):
    occupied: int | None  # Bytes in its L3s.
    moved: int | None  # Bytes to and from memory, so far.


def sources(tree: Tree, plan: Plan, *, even_if_quiet: bool) -> dict[str, list[str]]:
    """Gives the counters that add up to each role's. A read interrupts a CPU of its L3."""
    if not tree.exists(f"{resctrl.ROOT}/mon_data") or not plan.layout.pools:
        return {}
    quiet = NO_CPUS if even_if_quiet else union(setting.cpus for setting in plan.of(Unwatched))
    controls, caches, found = resctrl.control_groups(tree), resctrl.caches(tree), {}
    members = {f: tree.cpus(f"{f}/cpus_list") for f in (*controls, *resctrl.monitor_groups(tree))}
    online = union(cache.cpus for cache in caches.values())
    for role, cpus in plan.layout.whole_roles.items():
        own = {number: cache.cpus for number, cache in caches.items() if cache.cpus & cpus}
        if not union(own.values()) & quiet:
            groups = (
                [resctrl.ROOT, *controls]
                if union(own.values()) <= cpus
                else _groups_of(cpus & online, members)
            )
            found[role] = [f"{g}/mon_data/mon_L3_{number:02}" for g in groups for number in own]
    return found


def _groups_of(cpus: CpuSet, members: Mapping[str, CpuSet]) -> list[str]:
    inside = {folder: own for folder, own in members.items() if own and own <= cpus}
    return [*inside] if union(inside.values()) == cpus else []


def read(tree: Tree, folders: list[str]) -> Counters:
    def total(name: str) -> int | None:
        texts = [tree.get(f"{folder}/{name}") for folder in folders]
        return sum(map(int, texts)) if texts and all(map(str.isdecimal, texts)) else None

    return Counters(total("llc_occupancy"), total("mbm_total_bytes"))


def since(
    tree: Tree, folders: list[str], before: Counters, seconds: float
) -> tuple[int | None, float | None]:
    """Gives the bytes in the L3s, and the bytes a second that have moved."""
    occupied, moved = read(tree, folders)
    if moved is None or before.moved is None or moved < before.moved:
        return occupied, None
    return occupied, (moved - before.moved) / seconds
