"""The pools' slices, and the confinement of everything else.

Confinement has two layers. AllowedCPUs= on each other top-level slice works on every kernel.
A cpuset partition, where the kernel's is safe, also holds new slices and the root cgroup.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tuned_epyc.errors import HostError, some
from tuned_epyc.host import cgroups, cpuset_partition, pins, tenants
from tuned_epyc.host.cgroups import POOLS, folder_of
from tuned_epyc.host.drivers.base import Context, Driver, Finding
from tuned_epyc.host.drivers.slice_checks import check_confinement, check_slice
from tuned_epyc.host.systemd import kind_of
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack
from tuned_epyc.machine.tree import CPU_FOLDER, NODE_FOLDER
from tuned_epyc.policy.plan import LEFTOVER_POOL
from tuned_epyc.policy.settings import (
    POOLS_SLICE,
    Confinement,
    CpuSetting,
    Slice,
    is_pool_slice,
    pool_slice,
)

# These get their limit even before they exist.
_USUAL_UNITS = ("init.scope", "system.slice", "user.slice", "machine.slice")


class _Limit(NamedTuple):
    cpus: CpuSet
    nodes: CpuSet = NO_CPUS

    def drop_in(self, unit: str) -> str:
        """An empty assignment clears what earlier files allowed."""
        lines = [f"[{kind_of(unit)}]"]
        for name, numbers in (("AllowedCPUs", self.cpus), ("AllowedMemoryNodes", self.nodes)):
            lines += [f"{name}=", f"{name}={pack(numbers)}"] if numbers else []
        return "\n".join(lines)


def _is_ours(unit: str) -> bool:
    return unit == POOLS_SLICE or is_pool_slice(unit)


class SliceDriver(Driver[CpuSetting]):
    """The journal has our slices, and the CPUs that each other unit was allowed before."""

    name = "slices"
    handles = (Slice, Confinement)
    other_parts = (pins.JOURNAL_PART,)
    needs_all_settings = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pins = context.journal_of(self, pins.JOURNAL_PART)

    def apply(self, settings: Sequence[CpuSetting]) -> list[CpuSetting]:
        if settings:
            with self.attempt(settings[0].section, "set up the pools"):
                self._converge(settings)
        return []

    def _converge(self, settings: Sequence[CpuSetting]) -> None:
        systemd, confinement = self.context.systemd, _confinement(settings)
        limits = {s.name: _Limit(s.cpus, s.nodes) for s in settings if isinstance(s, Slice)}
        pools = list(limits)
        others = self._other_units() if confinement else []
        new = {
            unit: {"cpus": systemd.allowed(unit, "cpus")}
            for unit in others
            if unit not in self.originals
        }
        self.journal.remember({**dict.fromkeys(pools), **new})
        if confinement:
            limits.update({unit: self._outside_limit(unit, confinement) for unit in others})
        outdated = [
            u for u, limit in limits.items() if not systemd.has_drop_in(u, limit.drop_in(u))
        ]
        holds = not outdated and all(self.check(setting).passes for setting in settings)
        if holds and not self._pins.originals:
            return
        # The look at every thread can overlap systemd's work, unless that work erases pins.
        newly_confined = confinement if outdated else None
        keeps_pins = cgroups.keeps_pins(self.host)
        if newly_confined and not keeps_pins:
            self._name_tenants(newly_confined)
        with pins.kept(self.host, self._pins):
            if holds:
                return
            self._ask_for_pools(limits)
            if newly_confined and keeps_pins:
                self._name_tenants(newly_confined)
            self._await_cpusets(pools)
            self._set_limits(settings[0].section, limits)
            if confinement and cpuset_partition.is_needed(self.host):
                cpuset_partition.make(self.host)
        for finding in map(self.check, settings):
            if not finding.passes:
                self.note(finding.setting.section, f"{finding.setting.label}: {finding.cause}")

    def _ask_for_pools(self, limits: Mapping[str, _Limit]) -> None:
        """A slice that is new to systemd reads its drop-in as it starts, with no reload."""
        for unit, limit in limits.items():
            self.context.systemd.set_drop_in(unit, limit.drop_in(unit))
        if nodes := limits[POOLS_SLICE].nodes:
            self._set_cpuset(POOLS_SLICE, mems=pack(nodes))
        self.context.systemd.ask_to_start(*filter(is_pool_slice, limits))  # With their parent.

    def _await_cpusets(self, pools: list[str]) -> None:
        """Where a cpuset change erases pins, the reload must come while they are being kept."""
        self.context.systemd.wait()
        have_cpusets = all(self.host.exists(f"{folder_of(unit)}/cpuset.cpus") for unit in pools)
        if not have_cpusets or not cgroups.keeps_pins(self.host):
            self.context.systemd.reload_if_needed()
        # Not even a reload makes systemd 257 give a cpuset to a pool that was already running.
        if not have_cpusets:
            for folder in (cgroups.ROOT, POOLS):
                self.host.write(f"{folder}/cgroup.subtree_control", "+cpuset")

    def _set_limits(self, section: str, limits: Mapping[str, _Limit]) -> None:
        # Older kernels keep a parent as wide as its children, so the children go first.
        unclaimed = limits.get(pool_slice(LEFTOVER_POOL), limits[POOLS_SLICE])
        for unit in set(cgroups.slices(self.host, POOLS)) - set(limits):
            self._set_cpuset(unit, cpus=pack(unclaimed.cpus))
        for unit in sorted(limits, key=folder_of, reverse=True):
            with self.attempt(section, f"limit {unit}"):
                self._set_cpuset(unit, cpus=pack(limits[unit].cpus), mems=pack(limits[unit].nodes))

    def release(self, kept: Sequence[CpuSetting]) -> None:
        confinement = _confinement(kept)
        stale = [unit for unit in self.stale(kept) if _is_ours(unit) or not confinement]
        pool_cpus = next((s.cpus for s in kept if s.name == POOLS_SLICE), None)
        must_dissolve = cpuset_partition.exists(self.host) and (
            not confinement or self.host.cpus(f"{POOLS}/cpuset.cpus") != pool_cpus
        )
        if not self.originals or not (stale or must_dissolve):
            return
        with self.attempt("rollback", "undo the slices"):
            with pins.kept(self.host, self._pins):
                if must_dissolve:
                    cpuset_partition.dissolve(self.host)
                self._lift_limits(stale)
                self._retire([unit for unit in stale if _is_ours(unit)])
            if not kept:
                self._pins.forget(self._pins.originals)
            self.journal.forget(stale)

    def _lift_limits(self, units: list[str]) -> None:
        systemd = self.context.systemd
        for unit in units:
            systemd.remove_drop_in(unit)
        try:
            systemd.reload_if_needed()
        except HostError:
            # As when /run is full. The CPUs come back all the same, and the journal stays.
            self._widen(units, lambda unit, kind: (self.originals.get(unit) or {}).get(kind, ""))
            raise
        self._widen(units, systemd.allowed)

    def _widen(self, units: list[str], allowed: Callable[[str, str], str]) -> None:
        pools_stay = POOLS_SLICE not in units
        strays = [] if pools_stay else cgroups.slices(self.host, POOLS)
        for unit in sorted({*units, *strays}, key=folder_of):
            if not self.host.get(f"{folder_of(unit)}/cpuset.cpus"):
                continue
            if not _is_ours(unit):
                self._set_cpuset(unit, cpus=allowed(unit, "cpus"))
            else:  # No wider than its parent.
                cpus = (
                    self.host.get(f"{POOLS}/cpuset.cpus") if pools_stay else allowed(unit, "cpus")
                )
                self._set_cpuset(unit, cpus=cpus, mems=allowed(unit, "mems"))

    def check(self, setting: CpuSetting) -> Finding:
        if isinstance(setting, Slice):
            return check_slice(self.context, setting)
        others = (unit for unit in self.originals if not _is_ours(unit))
        limits = {unit: self._outside_limit(unit, setting).cpus for unit in others}
        return check_confinement(self.host, setting, limits, pools=self.originals)

    def _other_units(self) -> list[str]:
        # systemd puts "_" before a few names. The partition holds those.
        units = {*_USUAL_UNITS, *cgroups.slices(self.host, cgroups.ROOT), *self.originals}
        return sorted(unit for unit in units if not _is_ours(unit) and not unit.startswith("_"))

    def _outside_limit(self, unit: str, confinement: CpuSetting) -> _Limit:
        """A narrower limit that the unit had before the confinement still counts."""
        own = cpuset.parse(self.originals[unit]["cpus"])
        return _Limit(own & confinement.cpus or confinement.cpus)

    def _name_tenants(self, confinement: Confinement) -> None:
        where = f"confined to CPUs {pack(confinement.cpus)}"
        if managers := tenants.managers(self.host):
            advice = "use steer with them, or place each VM anew with tuned-epyc vm --into"
            self.note(confinement.section, f"now {where}: {some(managers)}; {advice}")
        if pinned := list(tenants.outsiders(self.host, confinement.cpus, pinned=True)):
            self.note(
                confinement.section, f"now {where}, though pinned to pool CPUs: {some(pinned)}"
            )

    def _set_cpuset(self, unit: str, **values: str) -> None:
        """Writes what systemd's configuration now says.

        A reload does not always: systemd 257 keeps a running slice's old cpuset, and the kernel
        lets no version empty one. So no limit is written as everything.
        """
        everything = {"mems": f"{NODE_FOLDER}/has_memory", "cpus": f"{CPU_FOLDER}/possible"}
        for kind, wanted in values.items():
            if kind == "mems" and not _is_ours(unit):
                continue
            path = f"{folder_of(unit)}/cpuset.{kind}"
            with contextlib.suppress(FileNotFoundError):
                if self.host.read(path) != wanted:
                    self.host.write(path, wanted or self.host.get(everything[kind]))

    def _retire(self, units: list[str]) -> None:
        """The pools go first, or their parent's cgroup can stay behind."""
        in_order = sorted(units, key=folder_of, reverse=True)
        running = (unit for unit in in_order if self.host.exists(folder_of(unit)))
        self.context.systemd.stop_alone(
            *(unit for unit in running if not cgroups.is_populated(self.host, folder_of(unit)))
        )


def _confinement(settings: Sequence[CpuSetting]) -> Confinement | None:
    return next((setting for setting in settings if isinstance(setting, Confinement)), None)
