"""Sets up the pools' slices, and confines everything else.

A slice that nobody uses is only a drop-in, since loading it turns the cpuset controller on for
the whole host. A cpuset partition does the confining. Where the kernel's is unsafe or invalid,
each other top-level slice gets an AllowedCPUs= instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tuned_epyc.errors import some
from tuned_epyc.host import cgroups, cpuset_partition, cpusets, kernel, pins, tenants, unit_limits
from tuned_epyc.host.cgroups import POOLS, folder_of
from tuned_epyc.host.drivers.base import Context, Driver, Finding
from tuned_epyc.host.drivers.slice_checks import check_confinement, check_slice
from tuned_epyc.host.unit_limits import Limit
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.sysfs import offline_cpus
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.plan import LEFTOVER_POOL
from tuned_epyc.policy.settings import (
    POOLS_SLICE,
    Confinement,
    CpuSetting,
    Slice,
    is_own_slice,
    is_pool_slice,
    pool_slice,
)

# These get their limit even before they exist.
_USUAL_UNITS = ("init.scope", "system.slice", "user.slice", "machine.slice")


class SliceDriver(Driver[CpuSetting]):
    """The journal has the CPUs that each other unit was allowed before, and our slices.

    With epyc.slice it has every CPU that has been online meanwhile. A top-level slice that is a
    pool's home has its earlier nodes too.
    """

    name = "slices"
    handles = (Slice, Confinement)
    other_parts = (pins.JOURNAL_PART, unit_limits.JOURNAL_PART)
    needs_all_settings = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._systemd = context.systemd
        self._pins = context.journal_of(self, pins.JOURNAL_PART)
        self._files = context.journal_of(self, unit_limits.JOURNAL_PART)

    def apply(self, settings: Sequence[CpuSetting]) -> list[CpuSetting]:
        """What systemd or a full disk holds up is raised, so that it is tried again."""
        if not settings:
            return []
        causes = self.context.causes
        may_be_erased = Cause.CPUSET_CHANGE in causes or (
            bool(causes & (Cause.APPLY | Cause.CPU_HOTPLUG))
            and (cpusets.is_controller_on(self.host) or self._lacks_a_drop_in())
        )
        self._journal_pools(settings)
        with pins.kept(self.host, self._pins, may_be_erased=may_be_erased):
            try:
                if causes != Cause.NEW_PIN:
                    self._converge(settings)
            except OSError as error:
                self.note(settings[0].section, f"cannot set up the pools: {error.strerror}")
        return []

    def _journal_pools(self, settings: Sequence[CpuSetting]) -> None:
        pools = dict.fromkeys(filter(is_own_slice, _limits(settings)))
        homes = {unit: self._home_entry(unit) for unit in _limits(settings) if unit not in pools}
        online = {"online": pack(self._once_online | self.context.online)}
        self.journal.replace({**pools, **self.originals, **homes, POOLS_SLICE: online})

    def _home_entry(self, unit: str) -> dict[str, str]:
        entry = dict(self.originals.get(unit, {}))
        for key, name in (("cpus", "AllowedCPUs"), ("nodes", "AllowedMemoryNodes")):
            if key not in entry:
                entry[key] = pack(unit_limits.configured(self._systemd, unit, name))
        return entry

    def _is_confined_unit(self, unit: str) -> bool:
        return not is_own_slice(unit) and "nodes" not in self.originals[unit]

    @property
    def _once_online(self) -> CpuSet:
        return cpuset.parse((self.originals.get(POOLS_SLICE) or {}).get("online", ""))

    def _converge(self, settings: Sequence[CpuSetting]) -> None:
        limits, confinement = _limits(settings), _confinement(settings)
        if not self._files.originals and all(self._holds(setting) for setting in settings):
            return
        loaded = self._prepare(settings)
        if confinement and not self._is_confined():
            self._name_tenants(confinement)
        partitions = [s for s in settings if isinstance(s, Slice) and s.partition != "member"]
        needed = (
            [*limits] if confinement else sorted({*loaded, *(pool.name for pool in partitions)})
        )
        if needed:
            self._run_pools(limits, loaded, [*dict.fromkeys([POOLS_SLICE, *needed])])
        if confinement:
            self._confine(confinement, limits)
        elif partitions:
            cpuset_partition.reserve(self.host, partitions, ())
        for pool in (pool for pool in partitions if pool.cpus & self.context.online):
            with self.attempt(pool.section, f"make {pool.name} a cpuset partition"):
                cpuset_partition.make(
                    self.host, pool.name, cpuset_partition.kind_for(self.host, pool)
                )
        for finding in map(self.check, settings):
            if not finding.passes:
                self.note(finding.setting.section, f"{finding.setting.label}: {finding.cause}")

    def _prepare(self, settings: Sequence[CpuSetting]) -> set[str]:
        """Writes the pools' drop-ins, and gives the slices that systemd has loaded already."""
        self._journal_pools(settings)
        for unit, limit in _limits(settings).items():
            unit_limits.write_drop_in(self.host, unit, limit)
        return self._systemd.loaded(*_limits(settings))

    def _holds(self, setting: CpuSetting) -> bool:
        is_plainly_missing = isinstance(setting, Confinement) and not self._is_confined()
        return not is_plainly_missing and self.check(setting).passes

    def _is_confined(self) -> bool:
        return any(
            self._is_confined_unit(unit)
            or (not is_pool_slice(unit) and cpuset_partition.exists(self.host, unit))
            for unit in self.originals
        ) or cpuset_partition.exists(self.host)

    def _run_pools(self, limits: Mapping[str, Limit], loaded: set[str], units: list[str]) -> None:
        # Older kernels change no cpuset whose children have CPUs or nodes that it does not list.
        if limits[POOLS_SLICE].nodes:
            parent = Limit(self.host.cpus(f"{POOLS}/cpuset.cpus"), limits[POOLS_SLICE].nodes)
            cpusets.write(self.host, POOLS_SLICE, parent)
        unclaimed = Limit(limits.get(pool_slice(LEFTOVER_POOL), limits[POOLS_SLICE]).cpus, None)
        unknown = dict.fromkeys(set(cgroups.slices(self.host, POOLS)) - set(limits), unclaimed)
        self._write_cpusets({**limits, **unknown})
        self._tell({unit: limits[unit] for unit in _children_first(loaded)})
        self._systemd.ask_to_start(*units)
        self._systemd.wait()
        cpusets.enable_for_pools(self.host)
        self._write_cpusets({**limits, **unknown})

    def _confine(self, confinement: Confinement, limits: Mapping[str, Limit]) -> None:
        host, homes = self.host, confinement.pool_homes
        units = [unit for unit in self._other_units() if unit not in homes]
        if kernel.has_safe_partitions(host):
            pool_cpus = union(limit.cpus for limit in limits.values()) - confinement.cpus
            overlapping = cpuset_partition.overlapping(host, pool_cpus, homes)
            self._limit([u for u in units if u in overlapping or u in self.originals], confinement)
            if limits[POOLS_SLICE].cpus == confinement.cpus:
                return  # Top-level slices own every pool.
            cpuset_partition.make(host)
        if cpuset_partition.state(host) != "root":
            self._limit(units, confinement)

    def _limit(self, units: list[str], confinement: Confinement) -> None:
        new = (unit for unit in units if unit not in self.originals)
        self.journal.remember(
            {unit: {"cpus": pack(unit_limits.configured(self._systemd, unit))} for unit in new}
        )
        limits = {unit: self._outside_limit(unit, confinement) for unit in units}
        for unit, limit in limits.items():
            unit_limits.write_drop_in(self.host, unit, limit)
        self._tell({unit: limits[unit] for unit in sorted(self._systemd.loaded(*units))})
        self._write_cpusets(limits)

    def release(self, kept: Sequence[CpuSetting]) -> None:
        confinement = _confinement(kept)
        stale = [u for u in self.stale(kept) if not (confinement and self._is_confined_unit(u))]
        pool_cpus = next((s.cpus for s in kept if s.name == POOLS_SLICE), None)
        must_dissolve = cpuset_partition.exists(self.host) and (
            not confinement or self.host.cpus(f"{POOLS}/cpuset.cpus") != pool_cpus
        )
        has_pins_left = not kept and self._pins.originals
        pools = [u for u in self.originals if u != POOLS_SLICE and not self._is_confined_unit(u)]
        outdated = cpuset_partition.outdated(self.host, pools, kept, must_all_go=must_dissolve)
        if not (stale or outdated or has_pins_left or (must_dissolve and self.originals)):
            return
        # Only while it is on does the cpuset controller give returning CPUs back to threads.
        was_on = cpusets.is_controller_on(self.host) and self.host.exists(POOLS)
        must_stay_on = was_on and bool(self._once_online & offline_cpus(self.host))
        is_idle = not must_stay_on and not cgroups.is_populated(self.host, POOLS)
        is_apply_next = not kept or not self.context.is_update  # It writes the drop-ins again.
        if self._is_confined() and not confinement and is_idle and is_apply_next:
            stale = [*self.originals]  # Under steer, a pool that nobody uses does not run.
        with self.attempt("rollback", "undo the slices", must_succeed=True):
            if must_dissolve and confinement:
                self._prepare(kept)  # The partition is opened only if it can be closed again.
            is_late = not self.originals
            may_be_erased = was_on or self._lacks_a_drop_in()
            with pins.kept(self.host, self._pins, may_be_erased=may_be_erased, may_be_cut=is_late):
                cpuset_partition.dissolve_all(self.host, outdated)
                if must_dissolve:
                    cpuset_partition.dissolve(self.host)
                if must_stay_on and POOLS_SLICE in stale:
                    stale.remove(POOLS_SLICE)
                    self._open_pools_slice()
                limits = {unit: self._original_limit(unit) for unit in stale}
                self._lift(limits)
                if POOLS_SLICE in stale and was_on:
                    unlimited = (unit for unit in stale if not limits[unit].cpus)
                    cpusets.clear(self.host, [*unlimited, *cgroups.slices(self.host, POOLS)])
                    cpusets.give_back_offline_cpus(self.host)
            self.journal.forget(stale)
            if not confinement:
                pins.forget_kernel_threads(self.host, self._pins)
            if not self.originals:
                pins.forget_all_that_is_back(self.host, self._pins)

    def _lacks_a_drop_in(self) -> bool:
        return not all(unit_limits.cpus_in_drop_in(self.host, unit) for unit in self.originals)

    def _open_pools_slice(self) -> None:
        everything = Limit(self.host.cpus(f"{CPU_FOLDER}/possible"), None)
        unit_limits.write_drop_in(self.host, POOLS_SLICE, everything)
        self._tell({POOLS_SLICE: everything})
        self._write_cpusets(
            dict.fromkeys([POOLS_SLICE, *cgroups.slices(self.host, POOLS)], Limit(NO_CPUS))
        )

    def _lift(self, limits: Mapping[str, Limit]) -> None:
        units = [*limits]
        for unit in units:
            unit_limits.remove_drop_in(self.host, unit)
        self._widen(limits)
        loaded = _children_first(self._systemd.loaded(*units))
        self._tell({unit: limits[unit] for unit in loaded})
        self._widen(limits)  # For a child's change, systemd writes the parent's old CPUs again.
        running = (u for u in loaded if is_own_slice(u) and self.host.exists(folder_of(u)))
        self._systemd.stop_alone(
            *(unit for unit in running if not cgroups.is_populated(self.host, folder_of(unit)))
        )

    def _widen(self, limits: Mapping[str, Limit]) -> None:
        if POOLS_SLICE in limits:
            others = dict.fromkeys(cgroups.slices(self.host, POOLS), Limit(NO_CPUS))
            for unit in sorted({**others, **limits}, key=folder_of):  # The parent widens first.
                cpusets.write(self.host, unit, limits.get(unit, Limit(NO_CPUS)))
        else:  # The apply that follows gives the work of a removed pool its CPUs.
            self._write_cpusets({unit: limits[unit] for unit in limits if not is_own_slice(unit)})

    def _original_limit(self, unit: str) -> Limit:
        """An AllowedCPUs= that an administrator has set since ours stays."""
        if is_own_slice(unit):
            return Limit(NO_CPUS)
        now = unit_limits.configured(self._systemd, unit)
        is_ours = unit_limits.cpus_in_drop_in(self.host, unit) in (now, NO_CPUS)
        cpus, nodes = (self.originals[unit].get(key) for key in ("cpus", "nodes"))
        return Limit(
            cpuset.parse(cpus) if is_ours else now, None if nodes is None else cpuset.parse(nodes)
        )

    def check(self, setting: CpuSetting) -> Finding:
        if isinstance(setting, Slice):
            return check_slice(self.context, setting, pools=self.originals)
        assert isinstance(setting, Confinement)
        others = filter(self._is_confined_unit, self.originals)
        limits = {unit: self._outside_limit(unit, setting).cpus for unit in others}
        return check_confinement(self.host, setting, limits, pools=self.originals)

    def _other_units(self) -> list[str]:
        # systemd puts "_" before a few names. The partition holds those.
        units = {*_USUAL_UNITS, *cgroups.slices(self.host, cgroups.ROOT), *self.originals}
        return sorted(unit for unit in units if not is_own_slice(unit) and not unit.startswith("_"))

    def _outside_limit(self, unit: str, confinement: CpuSetting) -> Limit:
        """A narrower limit that the unit had before the confinement still counts."""
        own = cpuset.parse(self.originals[unit]["cpus"])
        return Limit(own & confinement.cpus or confinement.cpus, None)

    def _name_tenants(self, confinement: Confinement) -> None:
        where = f"confined to CPUs {pack(confinement.cpus)}"
        if managers := tenants.managers(self.host, but=confinement.pool_homes):
            advice = "add their slice to a units. line, use steer, or run tuned-epyc vm --into"
            self.note(confinement.section, f"now {where}: {some(managers)}; {advice}")
        if pinned := list(tenants.outsiders(self.host, confinement, pinned=True)):
            self.note(
                confinement.section, f"now {where}, though pinned to pool CPUs: {some(pinned)}"
            )

    def _tell(self, limits: Mapping[str, Limit]) -> None:
        unit_limits.tell(self.host, self._systemd, self._files, limits)

    def _write_cpusets(self, limits: Mapping[str, Limit]) -> None:
        for unit in _children_first(limits):
            with self.attempt("epyc_partition", f"limit {unit}"):
                cpusets.write(self.host, unit, limits[unit])


def _limits(settings: Sequence[CpuSetting]) -> dict[str, Limit]:
    return {s.name: Limit.of(s) for s in settings if isinstance(s, Slice)}


def _children_first(units: Iterable[str]) -> list[str]:
    """Older kernels keep a parent as wide as its children."""
    return sorted(units, key=folder_of, reverse=True)


def _confinement(settings: Sequence[CpuSetting]) -> Confinement | None:
    return next((setting for setting in settings if isinstance(setting, Confinement)), None)
