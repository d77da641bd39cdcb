"""Works out what a plan would do to the work that runs on this host, or is set up to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tuned_epyc.errors import EpycError, some
from tuned_epyc.host import cgroups, facts, libvirt, tasks, unit_names
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine import memory
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.observe import usage
from tuned_epyc.observe.usage import Workload
from tuned_epyc.policy.plan import HOUSEKEEPING_ROLE, LEFTOVER_POOL, Plan, pool_role
from tuned_epyc.policy.settings import (
    POOLS_SLICE,
    Eviction,
    Hugepages,
    PoolService,
    Slice,
    is_pool_slice,
    pool_slice,
)
from tuned_epyc.policy.values import format_size

_NOTABLE_MEMORY = 16 << 20


class Impact(NamedTuple):
    effect: str  # "moves", "fails", "memory", "pages", "overlap", "restart", "reload" or "unknown".
    kind: str  # "unit", "container", "VM", "task" or "node".
    name: str
    detail: str


class Survey:
    def __init__(self, host: Host, machine: Machine, active: Plan, planned: Plan) -> None:
        self._host, self._machine, self._active, self._planned = host, machine, active, planned
        self._services = {service.name: service for service in planned.of(PoolService)}

    def impacts(self) -> list[Impact]:
        found = [*self._pages_in_use()]
        if _placement(self._active) == _placement(self._planned):
            return found
        found += [i for workload in usage.workloads(self._host) for i in self._running(workload)]
        found += self._reload()
        found += self._services_that_fail()
        try:
            found += dict.fromkeys(self._domains())
        except (OSError, EpycError) as error:
            found.append(Impact("unknown", "VM", "libvirt's domains", f"cannot be read: {error}"))
        return found

    def _pages_in_use(self) -> Iterator[Impact]:
        """The kernel frees them when their program ends, and it may then not start again."""
        counts = facts.original_pages(self._host)
        counts.update({(s.node, s.size): s.count for s in self._planned.of(Hugepages)})
        nodes = [node.id for node in self._machine.nodes]
        for size in sorted({size for _, size in counts}):
            short = [i for node in nodes for i in self._shortage([node], size, counts, 0)]
            # Pages that are mapped and not yet touched are counted only for the whole host.
            promised = memory.promised_pages(self._host, size)
            yield from short or self._shortage(nodes, size, counts, promised)

    def _shortage(
        self, nodes: Sequence[int], size: int, counts: Mapping[tuple[int, int], int], promised: int
    ) -> Iterator[Impact]:
        now = {node: memory.persistent_pages(self._host, node, size) for node in nodes}
        kept = sum(counts.get((node, size), count) for node, count in now.items())
        used = promised + sum(memory.used_pages(self._host, node, size) for node in nodes)
        if kept < min(used, sum(now.values())):
            detail = (
                f"has {used} {format_size(size)} pages in use, but would keep {kept}; "
                "their program runs on, and may not start again"
            )
            yield Impact("pages", "node", pack(frozenset(nodes)), detail)

    def _limit(self, plan: Plan, unit: str) -> CpuSet:
        """Gives the online CPUs that a plan leaves to work in a slice."""
        limits = _limits(plan)
        if unit == POOLS_SLICE or is_pool_slice(unit):
            pool = "-".join(unit.removesuffix(".slice").split("-")[:2]) + ".slice"
            choices = [pool, pool_slice(LEFTOVER_POOL), POOLS_SLICE]
        else:
            choices = [unit.removesuffix(".slice").partition("-")[0] + ".slice", ""]
        limit = next((limits[name] for name in choices if name in limits), self._machine.cpus)
        return limit & self._machine.cpus

    def _running(self, workload: Workload) -> Iterator[Impact]:
        parts = workload.folder.removeprefix(f"{cgroups.ROOT}/").split("/")
        unit = parts[1] if parts[0] == POOLS_SLICE and is_pool_slice([*parts, ""][1]) else parts[0]
        threads = [pair for g in workload.groups for pair in cgroups.affinities(self._host, g)]
        service, new = self._services.get(workload.name), self._limit(self._planned, unit)
        if service and service.cpus and f"/{service.slice}/" not in workload.folder:
            before = union({cpus for _, cpus in threads})
            can_move = service.cpus & new and service.name not in self._with_own_affinity
            if can_move and before != service.cpus:
                detail = f"from CPUs {pack(before)} to {service.wanted}"
                yield Impact("moves", "unit", service.name, detail)
                yield from self._memory_left(workload, before, service.cpus)
            if service.is_memory_bound or not (can_move or before <= service.cpus):
                what = "has its memory bound" if can_move else f"enters {service.wanted}"
                yield Impact("restart", "unit", service.name, f"{what} when you restart it")
            if can_move:
                return
        yield from self._moved_with_slice(workload, unit, threads)

    def _moved_with_slice(
        self, workload: Workload, unit: str, threads: Sequence[tuple[int, CpuSet]]
    ) -> Iterator[Impact]:
        old, new = self._limit(self._active, unit), self._limit(self._planned, unit)
        limits = {group.cpus or self._machine.cpus for group in workload.groups}
        allowed = union(limits)
        after = new if allowed == old else allowed & new or new
        if after == self._limit(self._planned, "") and cgroups.POOLS not in workload.folder:
            after = next((eviction.cpus for eviction in self._planned.of(Eviction)), after)
        # Any other mask is its owner's pin.
        given = [*self._active.of(Eviction), *self._earlier_service(workload.name)]
        unpinned = {*limits, *(setting.cpus & allowed for setting in given)}
        roaming = union(unpinned & {cpus for _, cpus in threads})
        cut = [(thread, pin) for thread, pin in threads if pin not in unpinned and not pin <= new]
        if roaming <= after and not cut:
            return
        before = roaming or allowed
        detail = f"from CPUs {pack(before)} to {pack(after)}"
        if allowed <= new:
            detail = f"to CPUs {pack(after)}, but for its pinned threads"
        yield Impact("moves", workload.kind, workload.name, detail)
        for thread, pin in cut:
            if task := tasks.read(self._host, thread):
                detail = f"from its pin on CPUs {pack(pin)} to {pack(pin & new or new)}"
                yield Impact("moves", "task", f"{task} of {workload.name}", detail)
        # The kernel moves bound memory along.
        if not any(own.name == unit and own.nodes for own in self._planned.of(Slice)):
            yield from self._memory_left(workload, before, after)

    def _earlier_service(self, name: str) -> list[PoolService]:
        return [service for service in self._active.of(PoolService) if service.name == name]

    @cached_property
    def _with_own_affinity(self) -> list[str]:
        return unit_names.with_own_affinity(self._host)

    def _memory_left(self, workload: Workload, before: CpuSet, after: CpuSet) -> Iterator[Impact]:
        if left := self._machine.memory_nodes(before) - self._machine.memory_nodes(after):
            for node, size in sorted(usage.memory_by_node(self._host, workload).items()):
                if node in left and size >= _NOTABLE_MEMORY:
                    detail = f"leaves {format_size(size)} on node {node}, away from its CPUs"
                    yield Impact("memory", workload.kind, workload.name, detail)

    def _reload(self) -> Iterator[Impact]:
        before, after = (
            {(s.name, s.slice) for s in p.of(PoolService)} for p in (self._active, self._planned)
        )
        if names := sorted({name for name, _ in before ^ after}):
            detail = (
                f"is reloaded, to read the Slice= of {some(names)}; "
                "a reload can cut running NVIDIA containers off their GPUs"
            )
            yield Impact("reload", "unit", "systemd", detail)

    def _services_that_fail(self) -> Iterator[Impact]:
        systemd = Systemd(self._host)
        for unit in self._with_own_affinity if systemd.is_running else ():
            with contextlib.suppress(EpycError):  # It is a template, or its file is broken.
                pin = systemd.affinity_of(unit)
                home = systemd.get(unit, "Slice", "Service")
                service = self._services.get(unit)
                if self._loses_all(pin, home, service.slice if service else home):
                    home = service.slice if service else home
                    detail = f"would no longer start: it has CPUAffinity={pack(pin)} in {home}"
                    yield Impact("fails", "unit", unit, detail)

    def _loses_all(self, pin: CpuSet, old_slice: str, new_slice: str) -> bool:
        had, has = self._limit(self._active, old_slice), self._limit(self._planned, new_slice)
        return bool(pin & had) and not pin & has

    def _domains(self) -> Iterator[Impact]:
        before = self._active.layout.roles if self._active.layout.pools else {}
        after = self._planned.layout.roles if self._planned.layout.pools else {}
        for claim in libvirt.claims(self._host):
            # libvirt pins each vCPU by itself, so one CPU out of reach is enough.
            pinned = claim.cpus | claim.helper_cpus
            if any(self._loses_all(frozenset([cpu]), claim.slice, claim.slice) for cpu in pinned):
                detail = f"would no longer start: it is pinned to CPUs {pack(pinned)}"
                yield Impact("fails", "VM", claim.name, f"{detail} in {claim.slice}")
            for role, cpus in after.items():
                own = claim.cpus if role == HOUSEKEEPING_ROLE else pinned  # Its emulator may share.
                shared = (cpus - before.get(role, NO_CPUS)) & own
                if shared and role != pool_role(LEFTOVER_POOL):
                    detail = f"is pinned to CPUs {pack(shared)}, which {role} would take"
                    yield Impact("overlap", "VM", claim.name, detail)


def _limits(plan: Plan) -> dict[str, CpuSet]:
    """Gives the CPUs of each slice. The empty name stands for everything outside the pools."""
    limits = {setting.name: setting.cpus for setting in plan.of(Slice)}
    layout = plan.layout
    closed = union(layout.pools[pool] for pool in layout.unbalanced)
    if limits and layout.isolation == "confine":
        return {**limits, "": layout.housekeeping}
    return {**limits, "": (layout.housekeeping | layout.pool_cpus) - closed} if closed else limits


def _placement(plan: Plan) -> object:
    return _limits(plan), plan.of(Eviction), plan.of(PoolService)
