"""Reads the resctrl filesystem, and takes the lock that its other users take."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator, Mapping

from tuned_epyc.errors import HostError
from tuned_epyc.host import cgroups
from tuned_epyc.machine.sysfs import online_cpus
from tuned_epyc.machine.tree import CPU_FOLDER, Tree
from tuned_epyc.policy.cache import Cache

ROOT = "/sys/fs/resctrl"
MONITORS = f"{ROOT}/mon_groups"
BANDWIDTH = "MB"
LOCK_SECONDS = 10

Schemata = dict[str, dict[int, int]]  # By resource, then by the kernel's id of an L3.

_L3_RESOURCES = ("L3", "L3CODE", "L3DATA")  # The mount option cdp splits the first in two.


def is_mounted(tree: Tree) -> bool:
    return tree.exists(f"{ROOT}/info")


@contextlib.contextmanager
def locked(tree: Tree, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor, deadline = os.open(tree.path(ROOT), os.O_DIRECTORY), time.monotonic() + LOCK_SECONDS
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise HostError(f"another program keeps {ROOT} locked; see lslocks")
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def control_groups(tree: Tree) -> list[str]:
    """Gives their directories, without that of the default group."""
    names = (n for n in cgroups.children(tree, ROOT) if n not in ("info", "mon_data", "mon_groups"))
    return [f"{ROOT}/{name}" for name in names]


def monitor_groups(tree: Tree) -> list[str]:
    return [f"{MONITORS}/{name}" for name in cgroups.children(tree, MONITORS)]


def schemata(tree: Tree, folder: str) -> Schemata:
    found: Schemata = {}
    for resource, pairs in re.findall(r"(\w+):(.*)", tree.get(f"{folder}/schemata")):
        if resource in (*_L3_RESOURCES, BANDWIDTH):
            numbers = re.findall(r"(\d+)= *([0-9a-f]+)", pairs)
            found[resource] = {
                int(n): int(v, 10 if resource == BANDWIDTH else 16) for n, v in numbers
            }
    return found


def l3_resources(of: Schemata) -> list[str]:
    return [resource for resource in of if resource in _L3_RESOURCES]


def line(resource: str, values: Mapping[int, int]) -> str:
    style = "d" if resource == BANDWIDTH else "x"
    return f"{resource}:" + ";".join(f"{n}={value:{style}}" for n, value in sorted(values.items()))


def caches(tree: Tree) -> dict[int, Cache]:
    """The ids have gaps, and need not be in the order of l3:N."""
    masks = (tree.get(f"{ROOT}/info/{resource}/cbm_mask") for resource in _L3_RESOURCES)
    ways, found, seen = int(next(filter(None, masks), "0"), 16).bit_length(), {}, set[int]()
    for cpu in sorted(online_cpus(tree)):
        folder = f"{CPU_FOLDER}/cpu{cpu}/cache/index3"
        if cpu not in seen and (number := tree.get(f"{folder}/id")):
            size = int(tree.get(f"{folder}/size").rstrip("K") or 0) << 10
            found[int(number)] = Cache(tree.cpus(f"{folder}/shared_cpu_list"), size, ways)
            seen |= found[int(number)].cpus
    return found
