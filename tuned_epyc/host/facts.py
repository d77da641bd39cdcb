"""Gathers what the planner needs to know of the running host."""

from __future__ import annotations

import contextlib
from collections.abc import Container

from tuned_epyc.errors import HostError
from tuned_epyc.host import cgroups, config_files, kernel, unit_names
from tuned_epyc.host.drivers.boot import NOHZ_FULL
from tuned_epyc.host.drivers.hugepages import HugepageDriver, by_pool
from tuned_epyc.host.journal import Journal, JournalError
from tuned_epyc.host.reconciler import DRIVERS
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine import memory
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.sysfs import offline_cpus
from tuned_epyc.policy.plan import Facts
from tuned_epyc.policy.settings import pool_slice


def gather(host: Host, machine: Machine, plugins: Container[str] = ()) -> Facts:
    return Facts(
        has_slices=cgroups.has_slices(host),
        has_per_node_boot_pages=kernel.has_per_node_boot_pages(host),
        has_nohz_full=host.exists(NOHZ_FULL),
        keeps_pins=kernel.keeps_pins(host),
        has_partitions=kernel.has_safe_partitions(host),
        has_remote_partitions=kernel.has_remote_partitions(host),
        has_sound_servers=kernel.has_sound_servers(host),
        has_cache_balancing=kernel.can_set_cache_balancing(host),
        deadline_servers=kernel.deadline_servers(host),
        units=unit_names.known(host),
        manager_cpus=config_files.manager_affinity(host),
        busy_slices=_slices_in_use(host),
        offline_cpus=offline_cpus(host),
        surveys={
            plugin: found
            for driver in DRIVERS
            if (plugin := driver.handles[0].plugin) in plugins and (found := driver.survey(host))
        },
        page_room=page_room(host, machine),
        original_pages=original_pages(host),
        surplus_pages={
            (node.id, size): memory.pool_count(host, node.id, size, "surplus")
            for node in machine.nodes
            for size in node.hugepages
        },
    )


def original_pages(host: Host) -> dict[tuple[int, int], int]:
    """Gives the counts that a rollback would restore, by node and page size."""
    with contextlib.suppress(JournalError):  # Apply and verify report it.
        return by_pool(Journal(host).part(HugepageDriver.name).originals)
    return {}


def page_room(host: Host, machine: Machine) -> dict[int, int]:
    available = memory.available(host)
    return {
        node.id: available[node.id] + sum(size * n for size, n in node.hugepages.items())
        for node in machine.nodes
        if node.id in available
    }


def _slices_in_use(host: Host) -> frozenset[str]:
    """At a boot no service runs yet, but each already requires its slice."""
    systemd, used = Systemd(host), set(cgroups.busy_pool_slices(host))
    top_level = cgroups.slices(host, cgroups.ROOT)
    used |= {unit for unit in top_level if cgroups.is_populated(host, cgroups.folder_of(unit))}
    if systemd.is_running:
        with contextlib.suppress(HostError):  # The apply reports that systemd is away.
            idle = systemd.loaded(pool_slice("*")) - used
            used |= {unit for unit in idle if systemd.get(unit, "RequiredBy")}
    return frozenset(used)
