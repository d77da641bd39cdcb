"""A cpuset partition takes its slice's CPUs away from every other cgroup."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from tuned_epyc.host import cgroups, irq_threads
from tuned_epyc.host.cgroups import POOLS, ROOT, folder_of
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.policy.settings import POOLS_SLICE, Confinement, CpuSetting, Slice, is_pool_slice

DEFINED_DOMAINS = "/etc/libvirt/qemu"


def state(host: Host, unit: str = POOLS_SLICE) -> str:
    return host.get(f"{folder_of(unit)}/cpuset.cpus.partition")


def exists(host: Host, unit: str = POOLS_SLICE) -> bool:
    """Says whether the slice is a partition, valid or not."""
    return state(host, unit) not in ("", "member")


def make(host: Host, unit: str = POOLS_SLICE, kind: str = "root") -> None:
    if state(host, unit) != kind:
        dissolve(host, unit)  # An invalid one does not heal.
        _change(host, unit, kind)


def dissolve(host: Host, unit: str = POOLS_SLICE) -> None:
    if exists(host, unit):
        _change(host, unit, "member")


def overlapping(host: Host, pool_cpus: CpuSet, pool_homes: Container[str]) -> list[str]:
    """A top-level cgroup with pool CPUs in its cpuset makes the partition invalid."""
    others = (n for n in cgroups.children(host, ROOT) if n != POOLS_SLICE and n not in pool_homes)
    return [name for name in others if host.cpus(f"{ROOT}/{name}/cpuset.cpus") & pool_cpus]


def is_spanned(host: Host) -> bool:
    """Says whether work that uses several pools at once runs, or is a VM that may start."""
    direct = (name for name in cgroups.children(host, POOLS) if not name.endswith(".slice"))
    domains = (host.get(f"{DEFINED_DOMAINS}/{name}") for name in host.entries(DEFINED_DOMAINS))
    return any(cgroups.is_populated(host, f"{POOLS}/{name}") for name in direct) or any(
        "<partition>/epyc</partition>" in text for text in domains
    )


def kind_for(host: Host, pool: Slice) -> str:
    """Pools share one load balancer for as long as some work spans them."""
    gives_way = pool.partition == "root" and is_pool_slice(pool.name) and is_spanned(host)
    return "member" if gives_way else pool.partition


def reserve(host: Host, pools: Sequence[Slice], others: Iterable[str]) -> None:
    """A partition inside a slice that is none needs its CPUs listed along its path."""
    wanted = {pool.name: pool.cpus for pool in pools if is_pool_slice(pool.name)}
    wanted[POOLS_SLICE] = union(wanted.values())
    for unit in (*(name for name in others if name not in wanted), *sorted(wanted, key=folder_of)):
        path, cpus = f"{folder_of(unit)}/cpuset.cpus.exclusive", wanted.get(unit, frozenset())
        if host.exists(path) and host.cpus(path) != cpus:
            host.write(path, pack(cpus))


def is_reserved(host: Host, unit: str) -> bool:
    return bool(host.get(f"{folder_of(unit)}/cpuset.cpus.exclusive"))


def outdated(
    host: Host, pools: Iterable[str], kept: Sequence[CpuSetting], *, must_all_go: bool
) -> list[str]:
    """Gives the partitions that must go first, since two may not overlap even between writes."""
    wanted = {s.name: s.cpus for s in kept if isinstance(s, Slice) and s.partition != "member"}
    present = [unit for unit in pools if exists(host, unit) or is_reserved(host, unit)]
    changed = [u for u in present if wanted.get(u) != host.cpus(f"{folder_of(u)}/cpuset.cpus")]
    if not is_reserved(host, POOLS_SLICE):
        return present if must_all_go else changed
    # Those that lie in no partition share one list of CPUs, and so go together.
    is_confined = any(isinstance(setting, Confinement) for setting in kept)
    return [*present, POOLS_SLICE] if must_all_go or changed or is_confined or not kept else []


def dissolve_all(host: Host, units: Sequence[str]) -> None:
    for unit in (unit for unit in units if unit != POOLS_SLICE):
        dissolve(host, unit)
    if POOLS_SLICE in units:
        reserve(host, (), units)


def cpus_handed_down(host: Host) -> CpuSet:
    """The kernel takes these out of the effective CPUs of the slice that holds the pools."""
    units = (u for u in cgroups.slices(host, POOLS) if state(host, u) in ("root", "isolated"))
    return union(host.cpus(f"{folder_of(unit)}/cpuset.cpus.effective") for unit in units)


def _change(host: Host, unit: str, new_state: str) -> None:
    """The kernel then gives each IRQ's thread all the CPUs outside the partitions."""
    host.write(f"{folder_of(unit)}/cpuset.cpus.partition", new_state)
    irq_threads.call_back(host)
