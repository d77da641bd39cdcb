"""The cpuset partition takes the pools' CPUs away from every other cgroup."""

from __future__ import annotations

from collections.abc import Iterator

from tuned_epyc.errors import some
from tuned_epyc.host import cgroups, irq_threads, kernel
from tuned_epyc.host.cgroups import POOLS, ROOT
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.policy.settings import POOLS_SLICE

_STATE = f"{POOLS}/cpuset.cpus.partition"


def state(host: Host) -> str:
    return host.get(_STATE)


def exists(host: Host) -> bool:
    """An invalid partition counts too."""
    return state(host) not in ("", "member")


def is_valid(host: Host) -> bool:
    return state(host) == "root"


def is_needed(host: Host) -> bool:
    """It is, where the kernel's are safe and none is in force."""
    return kernel.has_safe_partitions(host) and not is_valid(host)


def make(host: Host) -> None:
    dissolve(host)  # An invalid one does not heal.
    _change(host, "root")


def dissolve(host: Host) -> None:
    if exists(host):
        _change(host, "member")


def overlapping(host: Host, pool_cpus: CpuSet) -> list[str]:
    """A top-level cgroup with pool CPUs in its cpuset makes the partition invalid."""
    others = (name for name in cgroups.children(host, ROOT) if name != POOLS_SLICE)
    return [name for name in others if host.cpus(f"{ROOT}/{name}/cpuset.cpus") & pool_cpus]


def faults(host: Host) -> Iterator[str]:
    if is_needed(host):
        names = overlapping(host, host.cpus(f"{POOLS}/cpuset.cpus"))
        overlap = f", and pool CPUs are in the cpuset of {some(names)}" if names else ""
        yield f"the cpuset partition is {state(host) or 'absent'}{overlap}"


def _change(host: Host, new_state: str) -> None:
    """The kernel then gives each IRQ's thread all the CPUs outside the partition."""
    host.write(_STATE, new_state)
    irq_threads.call_back(host)
