"""Finds who runs in each pool, how much they use, and who is not where the plan wants them."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tuned_epyc.errors import some
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.sysfs import online_cpus
from tuned_epyc.observe import cache_use, usage
from tuned_epyc.observe.usage import Workload
from tuned_epyc.policy.plan import HOUSEKEEPING_ROLE, Plan, pool_role
from tuned_epyc.policy.settings import PoolService

ANYWHERE = "anywhere"  # The role of work that is in no pool, and not kept to housekeeping.
_FREE_BELOW = 0.05  # A CPU that was busy for less than this share of the time counts as free.
_NOTABLE_MEMORY = 64 << 20


class Resident(NamedTuple):
    workload: Workload
    role: str
    threads: Mapping[int, CpuSet]
    pinned_into: Mapping[str, CpuSet]  # By role, where its own is another.

    @property
    def cpus(self) -> CpuSet:
        return union(set(self.threads.values()))


class Usage(NamedTuple):
    resident: Resident
    load: float  # In CPUs.
    memory: Mapping[int, int]  # Bytes, by node.


class PoolUsage(NamedTuple):
    role: str
    cpus: CpuSet
    load: float
    free: CpuSet
    users: Sequence[Usage]  # The busiest come first.
    cache: int | None = None  # Bytes of L3, where the hardware counts them.
    bandwidth: float | None = None  # Bytes a second.

    @property
    def memory(self) -> Mapping[int, int]:
        return sum((Counter(user.memory) for user in self.users), Counter())


class Misplaced(NamedTuple):
    kind: str
    name: str
    detail: str


def is_in_slice_of(plan: Plan, pool: str, folder: str) -> bool:
    """Work that spans pools lies in the slice that holds them all."""
    own = tuple(f"{cgroups.folder_of(unit)}/" for unit in plan.slices_of(pool))
    inner = folder.removeprefix(f"{cgroups.POOLS}/")
    return folder.startswith(own) or (inner != folder and not inner.startswith("epyc-"))


def busy_pools(host: Host, plan: Plan) -> list[str]:
    used = {role for own in residents(host, plan) for role in (own.role, *own.pinned_into)}
    return [name for name in plan.layout.pools if pool_role(name) in used]


def residents(host: Host, plan: Plan) -> list[Resident]:
    layout = plan.layout
    roles = layout.whole_roles if layout.pools else {}
    role_of = {cpu: role for role, cpus in roles.items() for cpu in cpus}
    folders = {
        f"{cgroups.folder_of(unit)}/": pool_role(p)
        for p in layout.pools
        for unit in plan.slices_of(p)
    }
    found = []
    for workload in usage.workloads(host):
        threads = {n: cpus for g in workload.groups for n, cpus in cgroups.affinities(host, g)}
        touched = {
            mask: {role_of.get(cpu, ANYWHERE) for cpu in mask} for mask in set(threads.values())
        }
        every = set().union(*touched.values())
        role = next((r for folder, r in folders.items() if workload.folder.startswith(folder)), "")
        if not role and len(every) == 1:
            [role] = every
        # Such a program keeps its main threads outside, and pins its pollers into a pool.
        pinned: dict[str, CpuSet] = {}
        for mask, own in touched.items() if not role else ():
            if len(own) == 1 and (only := min(own)) not in (HOUSEKEEPING_ROLE, ANYWHERE):
                pinned[only] = pinned.get(only, NO_CPUS) | mask
        is_evicted = all(len(own) == 1 for own in touched.values()) and HOUSEKEEPING_ROLE in every
        if threads:
            found.append(
                Resident(
                    workload,
                    role or (HOUSEKEEPING_ROLE if is_evicted else ANYWHERE),
                    threads,
                    pinned,
                )
            )
    return found


def measure(
    host: Host, machine: Machine, plan: Plan, seconds: float, *, monitors_quiet: bool = False
) -> list[PoolUsage]:
    """Reading the memory takes part of the time that the load needs."""
    found = residents(host, plan)
    folders = cache_use.sources(host, plan, even_if_quiet=monitors_quiet)
    counted = {role: cache_use.read(host, own) for role, own in folders.items()}
    started, times = time.monotonic(), usage.cpu_times(host)
    used = [_cpu_seconds(host, resident.workload) for resident in found]
    memories = [usage.memory_by_node(host, resident.workload) for resident in found]
    time.sleep(max(0.0, started + seconds - time.monotonic()))
    elapsed, times = time.monotonic() - started, usage.cpu_times(host) - times
    caches = {
        role: cache_use.since(host, folders[role], old, elapsed) for role, old in counted.items()
    }
    users = [
        Usage(resident, max(0.0, _cpu_seconds(host, resident.workload) - before) / elapsed, memory)
        for resident, before, memory in zip(found, used, memories)
    ]
    users.sort(key=lambda user: (-round(user.load, 1), -sum(user.memory.values())))
    busy = {cpu: usage.share_of_time(times, "busy", [cpu]) for cpu in machine.cpus}
    roles = plan.layout.roles if plan.layout.pools else {}
    return [
        PoolUsage(
            role,
            cpus,
            sum(busy.get(cpu, 0) for cpu in cpus),
            frozenset(cpu for cpu in cpus if busy.get(cpu, 1) < _FREE_BELOW),
            [user for user in users if user.resident.role == role],
            *caches.get(role, (None, None)),
        )
        for role, cpus in {**roles, ANYWHERE: machine.cpus}.items()
    ]


def pinned_into(role: str, pools: Sequence[PoolUsage]) -> list[tuple[Workload, CpuSet]]:
    found = (user.resident for pool in pools for user in pool.users)
    return [(r.workload, r.pinned_into[role]) for r in found if role in r.pinned_into]


def _cpu_seconds(host: Host, workload: Workload) -> float:
    match = re.match(r"usage_usec (\d+)", host.get(f"{workload.folder}/cpu.stat"))
    return int(match[1]) / 1e6 if match else 0.0


def misplaced(
    host: Host, machine: Machine, plan: Plan, pools: Sequence[PoolUsage]
) -> Iterator[Misplaced]:
    services = {service.name: service for service in plan.of(PoolService) if service.cpus}
    for pool in pools:
        is_pool = pool.role not in (HOUSEKEEPING_ROLE, ANYWHERE)
        near = machine.memory_nodes(pool.cpus)
        for resident, _, memory in pool.users:
            kind, name = resident.workload.kind, resident.workload.name
            if (service := services.get(name)) and not resident.cpus <= service.cpus:
                detail = (
                    f"runs on CPUs {pack(resident.cpus)}; restart it to put it in {service.wanted}"
                )
                yield Misplaced(kind, name, detail)
            if kind == "container" and (cut := overruled(host, resident.workload)):
                yield Misplaced(
                    kind, name, f"asked for CPUs {pack(cut[0])}, but has {pack(cut[1])}"
                )
            far = {node: size for node, size in memory.items() if node not in near}
            if is_pool and sum(far.values()) > max(_NOTABLE_MEMORY, sum(memory.values()) / 2):
                yield Misplaced(
                    kind, name, f"has most of its memory on node {some(far)}, away from its CPUs"
                )


def overruled(host: Host, workload: Workload) -> tuple[CpuSet, CpuSet] | None:
    """Gives the CPUs that a container asked for and those that it has, if it lacks some."""
    online = online_cpus(host)
    for group in workload.groups:
        folder = group.folder
        while folder.startswith(workload.folder):
            if asked := host.cpus(f"{folder}/cpuset.cpus") & online:
                has = union(cpus for _, cpus in cgroups.affinities(host, group))
                inherited = asked & tasks.requested_cpus(host, tasks.SYSTEMD)
                # A program may pin its own threads, but none is likely to choose just these.
                if has and (not asked <= group.cpus or has == inherited != asked):
                    return asked, has
                break
            folder = folder.rpartition("/")[0]
    return None
