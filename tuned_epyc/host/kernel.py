"""What the running kernel can do. A file tells where one can, and else the release does."""

from __future__ import annotations

import re

from tuned_epyc.machine.tree import Tree


def keeps_pins(tree: Tree) -> bool:
    """Before Linux 6.2 a cpuset change erases each thread's own affinity.

    The file came with 6.8, so it errs on the safe side for backports.
    """
    return tree.exists("/sys/fs/cgroup/cpuset.cpus.isolated") or _is_at_least(tree, (6, 2))


def has_safe_partitions(tree: Tree) -> bool:
    """Linux 5.10 moves per-CPU threads out of a cpuset partition."""
    return keeps_pins(tree) or _is_at_least(tree, (6, 1), el9_build=182)


def has_per_node_boot_pages(tree: Tree) -> bool:
    return _is_at_least(tree, (5, 16), el9_build=179)


def _is_at_least(tree: Tree, version: tuple[int, int], el9_build: int | None = None) -> bool:
    """RHEL 9 calls itself 5.14 whatever it has backported."""
    release = tree.get("/proc/sys/kernel/osrelease")
    if el9_build and (el9 := re.match(r"5\.14\.0-(\d+)\..*el9", release)):
        return int(el9[1]) >= el9_build
    return tuple(map(int, re.findall(r"\d+", release)[:2])) >= version
