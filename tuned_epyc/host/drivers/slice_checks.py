"""What the kernel says of the pools' slices and of the confinement."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from itertools import islice

from tuned_epyc.errors import some
from tuned_epyc.host import cpuset_partition, tenants
from tuned_epyc.host.cgroups import folder_of
from tuned_epyc.host.drivers.base import Context, Finding
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.policy.settings import CpuSetting, Slice

_MOST_INTRUDERS = 1000


def check_slice(context: Context, setting: Slice) -> Finding:
    host, folder = context.host, folder_of(setting.name)
    if not host.exists(f"{folder}/cpuset.cpus"):
        return Finding.of(setting, False, "absent", "it is not running, or has no cpuset")
    asked, cpus, nodes = (
        host.cpus(f"{folder}/cpuset.{name}")
        for name in ("cpus", "cpus.effective", "mems.effective")
    )
    if asked != setting.cpus:
        return Finding.of(setting, False, pack(asked) or "all", "its AllowedCPUs= was changed")
    if cpus != setting.cpus & context.online:
        return Finding.of(setting, False, pack(cpus), "the kernel gives it other CPUs")
    if setting.nodes and nodes != setting.nodes:
        return Finding.of(setting, False, f"memory of nodes {pack(nodes)}", "it is not bound")
    return Finding.of(setting, True, setting.wanted)


def check_confinement(
    host: Host, setting: CpuSetting, limits: Mapping[str, CpuSet], pools: Container[str]
) -> Finding:
    """limits has the CPUs that each unit outside the pools should have."""
    causes = [
        *cpuset_partition.faults(host),
        *_limit_faults(host, limits),
        *_unknown_pools(host, pools),
    ]
    if intruders := list(islice(tenants.outsiders(host, setting.cpus), _MOST_INTRUDERS)):
        causes.append(f"on pool CPUs: {some(intruders, 4)}")
    actual = "not confined" if causes else pack(setting.cpus)
    return Finding.of(setting, not causes, actual, "; ".join(causes))


def _limit_faults(host: Host, limits: Mapping[str, CpuSet]) -> Iterator[str]:
    for unit, wanted in limits.items():
        actual = host.cpus(f"{folder_of(unit)}/cpuset.cpus")
        if actual != wanted and host.exists(folder_of(unit)):
            yield f"{unit} has CPUs {pack(actual) or 'all'}, not {pack(wanted)}"


def _unknown_pools(host: Host, pools: Container[str]) -> Iterator[str]:
    for name in tenants.unknown_pools(host, pools):
        yield f"{name} is no pool, but runs on the pools' CPUs: mend its services' Slice="
