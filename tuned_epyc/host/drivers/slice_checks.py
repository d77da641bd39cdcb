"""What the kernel says of the pools' slices and of the confinement."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from itertools import islice

from tuned_epyc.errors import some
from tuned_epyc.host import (
    cgroups,
    config_files,
    cpuset_partition,
    kernel,
    tasks,
    tenants,
    unit_limits,
)
from tuned_epyc.host.cgroups import folder_of
from tuned_epyc.host.drivers.base import Context, Finding
from tuned_epyc.host.system import Host
from tuned_epyc.host.unit_limits import Limit
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.policy.plan import LEFTOVER_POOL
from tuned_epyc.policy.settings import POOLS_SLICE, Confinement, Slice, is_pool_slice, pool_slice

_MOST_INTRUDERS = 1000
_LEAVE_IT = "restart its services, after fixing any Slice= that names it"


def check_slice(context: Context, setting: Slice, pools: Container[str]) -> Finding:
    host, folder = context.host, folder_of(setting.name)
    if not unit_limits.has_drop_in(host, setting.name, Limit.of(setting)):
        if not host.exists(f"{folder}/cpuset.cpus"):
            return Finding.of(setting, False, "absent", "it has no drop-in under /run")
        cpus = host.cpus(f"{folder}/cpuset.cpus")
        return Finding.of(setting, False, pack(cpus) or "all", "its drop-in under /run differs")
    if not host.exists(folder) and setting.partition == "member":
        return _check_idle_slice(context, setting)
    if not host.exists(f"{folder}/cpuset.cpus"):
        return Finding.of(setting, False, "all", "it has no cpuset")
    asked, cpus, nodes = (
        host.cpus(f"{folder}/cpuset.{name}")
        for name in ("cpus", "cpus.effective", "mems.effective")
    )
    if asked != setting.cpus:
        return Finding.of(setting, False, pack(asked) or "all", "its AllowedCPUs= was changed")
    if not setting.cpus & context.online:
        return Finding.of(setting, False, pack(cpus) or "none", "all its CPUs are offline")
    state = cpuset_partition.state(host, setting.name)
    if setting.name != POOLS_SLICE and (state or "member") != cpuset_partition.kind_for(
        host, setting
    ):
        return Finding.of(setting, False, pack(cpus), f"its cpuset partition is {state}")
    if setting.name == POOLS_SLICE:
        # Where partitions have taken all its CPUs, the kernel gives it those of its parent.
        handed_down = cpuset_partition.cpus_handed_down(host)
        cpus = handed_down if handed_down == asked & context.online else cpus | handed_down
    if cpus != setting.cpus & context.online:
        return Finding.of(setting, False, pack(cpus), "the kernel gives it other CPUs")
    if setting.nodes and nodes != setting.nodes:
        return Finding.of(setting, False, f"memory of nodes {pack(nodes)}", "it is not bound")
    if setting.name == POOLS_SLICE and (roaming := _roaming_slices(host, pools)):
        cause = f"{some(roaming)} is no pool, but may use the CPUs of pools; {_LEAVE_IT}"
        return Finding.of(setting, False, pack(cpus), cause)
    if is_pool_slice(setting.name) and (narrowed := _narrowed_by_manager(context, folder, cpus)):
        return Finding.of(setting, False, *narrowed)
    return Finding.of(setting, True, setting.wanted)


def _roaming_slices(host: Host, pools: Container[str]) -> list[str]:
    """The daemon keeps such a slice to the leftover pool, where there is one."""
    leftover = unit_limits.cpus_in_drop_in(host, pool_slice(LEFTOVER_POOL))
    cpus = {n: host.cpus(f"{folder_of(n)}/cpuset.cpus") for n in tenants.unknown_pools(host, pools)}
    return [name for name, own in cpus.items() if not own or own != leftover]


def _check_idle_slice(context: Context, setting: Slice) -> Finding:
    """systemd reads the drop-in when the slice is first used, unless it has loaded it before."""
    if context.systemd.loaded(setting.name):
        cpus = unit_limits.configured(context.systemd, setting.name)
        if cpus != setting.cpus:
            return Finding.of(setting, False, pack(cpus) or "all", "its AllowedCPUs= was changed")
    return Finding.of(setting, True, setting.wanted)


def _narrowed_by_manager(context: Context, folder: str, cpus: CpuSet) -> tuple[str, str] | None:
    """Gives what a service has of its pool, and why, if it inherited systemd's own affinity."""
    host = context.host
    inherited = cpus & (config_files.manager_affinity(host) or tasks.requested_cpus(host, 1))
    if not inherited or inherited == cpus:
        return None
    services = {
        name
        for group in cgroups.walk(host, start=folder)
        if any(own == inherited for _, own in cgroups.affinities(host, group))
        for name in re.findall(r"[^/]+\.service", group.folder)[:1]
    }
    names = [n for n in sorted(services) if not context.systemd.affinity_of(n)]
    cause = (
        f"{some(names)} inherited the CPUAffinity= of system.conf; take the pool's CPUs out of "
        f"that line, or give the service CPUAffinity={pack(cpus)}"
    )
    return (pack(inherited), cause) if names else None


def check_confinement(
    host: Host, setting: Confinement, limits: Mapping[str, CpuSet], pools: Container[str]
) -> Finding:
    """limits has the CPUs that each unit outside the pools should have."""
    causes = [
        *_partition_faults(host, setting),
        *_limit_faults(host, limits),
        *_unknown_pools(host, pools),
    ]
    if intruders := list(islice(tenants.outsiders(host, setting), _MOST_INTRUDERS)):
        causes.append(f"on pool CPUs: {some(intruders, 4)}")
    actual = "not confined" if causes else pack(setting.cpus)
    return Finding.of(setting, not causes, actual, "; ".join(causes))


def _partition_faults(host: Host, setting: Confinement) -> Iterator[str]:
    """Where top-level slices own every pool, the slice of the pools has housekeeping."""
    cpus, state = host.cpus(f"{cgroups.POOLS}/cpuset.cpus"), cpuset_partition.state(host)
    if kernel.has_safe_partitions(host) and state != "root" and cpus != setting.cpus:
        names = cpuset_partition.overlapping(host, cpus, setting.pool_homes)
        overlap = f", and pool CPUs are in the cpuset of {some(names)}" if names else ""
        yield f"the cpuset partition is {state or 'absent'}{overlap}"


def _limit_faults(host: Host, limits: Mapping[str, CpuSet]) -> Iterator[str]:
    for unit, wanted in limits.items():
        actual = host.cpus(f"{folder_of(unit)}/cpuset.cpus")
        if actual != wanted and host.exists(folder_of(unit)):
            yield f"{unit} has CPUs {pack(actual) or 'all'}, not {pack(wanted)}"


def _unknown_pools(host: Host, pools: Container[str]) -> Iterator[str]:
    for name in tenants.unknown_pools(host, pools):
        yield f"{name} is no pool, but runs on the pools' CPUs: {_LEAVE_IT}"
