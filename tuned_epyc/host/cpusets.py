"""Writes cpusets directly, where systemd cannot or will not."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Collection

from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.cgroups import POOLS, ROOT, folder_of
from tuned_epyc.host.system import Host
from tuned_epyc.host.unit_limits import Limit
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.machine.sysfs import offline_cpus
from tuned_epyc.machine.tree import CPU_FOLDER, NODE_FOLDER

_EVERYTHING = {"cpus": f"{CPU_FOLDER}/possible", "mems": f"{NODE_FOLDER}/has_memory"}


def is_controller_on(host: Host, folder: str = ROOT) -> bool:
    return "cpuset" in host.get(f"{folder}/cgroup.subtree_control").split()


def enable_for_pools(host: Host) -> None:
    for folder in (ROOT, POOLS):
        if not is_controller_on(host, folder):
            host.write(f"{folder}/cgroup.subtree_control", "+cpuset")


def write(host: Host, unit: str, limit: Limit) -> None:
    """The kernel does not empty a cpuset that is in use, so no limit is written as everything."""
    for kind, numbers in (("cpus", limit.cpus), ("mems", limit.nodes)):
        path = f"{folder_of(unit)}/cpuset.{kind}"
        if numbers is not None and host.cpus(path) != numbers:
            _write_unless_gone(host, path, pack(numbers) or host.get(_EVERYTHING[kind]))


def clear(host: Host, units: Collection[str]) -> None:
    """Empties these units' cpusets, which would stand in the way of any later partition.

    Only turning the controller off and on does that. It empties every cpuset, so it is done only
    where no other has anything in it.
    """
    ours = {folder_of(unit) for unit in units}
    if not any(_is_set(host, folder) for folder in ours):
        return
    folders = [path.removeprefix(host.root) for path, _, _ in os.walk(host.path(ROOT))]
    if any(_is_set(host, folder) for folder in folders if folder not in ours):
        return
    enabled = [folder for folder in folders if is_controller_on(host, folder)]
    try:
        for folder in reversed(enabled):
            _switch(host, folder, "-cpuset")
    finally:
        for folder in enabled:
            _switch(host, folder, "+cpuset")


def give_back_offline_cpus(host: Host) -> None:
    """A cpuset drops offline CPUs from each thread, and without one nothing ever adds them back."""
    if not (offline := offline_cpus(host)) or is_controller_on(host):
        return
    everything = host.cpus(_EVERYTHING["cpus"])
    for group in cgroups.walk(host):
        for thread, cpus in cgroups.affinities(host, group):
            if cpus == group.cpus and not offline <= tasks.requested_cpus(host, thread):
                with contextlib.suppress(OSError):  # It has ended, or the kernel has bound it.
                    host.set_affinity(thread, everything)


def _is_set(host: Host, folder: str) -> bool:
    return any(host.get(f"{folder}/cpuset.{kind}") for kind in ("cpus", "mems", "cpus.exclusive"))


def _switch(host: Host, folder: str, word: str) -> None:
    _write_unless_gone(host, f"{folder}/cgroup.subtree_control", word)


def _write_unless_gone(host: Host, path: str, value: str) -> None:
    """systemd removes cgroups and controllers beside us. A file that goes while open is ENODEV."""
    try:
        host.write(path, value)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise
