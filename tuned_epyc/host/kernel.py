"""What the running kernel can do. A file tells where one can, and else the release does."""

from __future__ import annotations

import re

from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.quiet import SCHEDULER_DEBUG


def keeps_pins(tree: Tree) -> bool:
    """Before Linux 6.2 a cpuset change erases each thread's own affinity.

    The file came with 6.8, so it errs on the safe side for backports.
    """
    return tree.exists("/sys/fs/cgroup/cpuset.cpus.isolated") or _is_at_least(tree, (6, 2))


def has_safe_partitions(tree: Tree) -> bool:
    """Linux 5.10 moves per-CPU threads out of a cpuset partition."""
    return keeps_pins(tree) or _is_at_least(tree, (6, 1), el9_build=182)


def has_remote_partitions(tree: Tree) -> bool:
    """Such a partition lies inside a cgroup that is none."""
    return tree.exists("/sys/fs/cgroup/cpuset.cpus.isolated")


def deadline_servers(tree: Tree) -> tuple[str, ...]:
    """Only root can see them, and only where debugfs is mounted."""
    names = (name for name in tree.entries(SCHEDULER_DEBUG) if name.endswith("_server"))
    return tuple(names) or ("fair_server",) * _is_at_least(tree, (6, 12))


def has_sound_servers(tree: Tree) -> bool:
    """Earlier deadline servers miscount their bandwidth, and warn if one is stopped while idle."""
    return _is_at_least(tree, (6, 18))


def can_set_cache_balancing(tree: Tree) -> bool:
    """Lockdown, which Secure Boot turns on, closes debugfs."""
    lockdown = tree.get("/sys/kernel/security/lockdown")
    return _is_at_least(tree, (7, 2)) and (not lockdown or "[none]" in lockdown)


def has_per_node_boot_pages(tree: Tree) -> bool:
    return _is_at_least(tree, (5, 16), el9_build=179)


def _is_at_least(tree: Tree, version: tuple[int, int], el9_build: int | None = None) -> bool:
    """RHEL 9 calls itself 5.14 whatever it has backported."""
    release = tree.get("/proc/sys/kernel/osrelease")
    if el9_build and (el9 := re.match(r"5\.14\.0-(\d+)\..*el9", release)):
        return int(el9[1]) >= el9_build
    return tuple(map(int, re.findall(r"\d+", release)[:2])) >= version
