"""Puts services in their pools, and never restarts one.

systemd cannot move a running service to another slice. A drop-in names the slice for its next
start, and until then its threads get the pool's CPUs as their affinity, where that is allowed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from tuned_epyc.host import (
    affinity,
    cgroups,
    cpusets,
    limit_holders,
    pins,
    service_files,
    tasks,
    unit_names,
)
from tuned_epyc.host.cgroups import Group, folder_of
from tuned_epyc.host.drivers.base import Context, Driver, Finding, State
from tuned_epyc.host.drivers.eviction import EvictionDriver, pinned_keys
from tuned_epyc.host.journal import JournalError
from tuned_epyc.host.systemd import TUNED_UNIT
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.policy.settings import PoolService
from tuned_epyc.policy.units import template_of


class ServiceDriver(Driver[PoolService]):
    """The journal has each service's slice, the masks that it was given, and its pinned threads."""

    name = "services"
    handles = (PoolService,)
    shared_parts = (pins.JOURNAL_PART, EvictionDriver.name)
    needs_all_settings = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._systemd = context.systemd
        self._pins = context.journal_of(self, pins.JOURNAL_PART)
        self._started_after: dict[str, list[str]] = {}  # The units that wait for each.

    def apply(self, settings: Sequence[PoolService]) -> list[PoolService]:
        if not settings:
            if not self.context.is_update and self.host.exists(service_files.LASTING):
                with self.attempt("epyc_partition", f"remove {service_files.LASTING}"):
                    service_files.keep_for_boot(self.host, {})
            return []
        self._write_drop_ins(settings)
        outside = [s.name for s in settings if s.name in self._folders and not self._is_in_slice(s)]
        limit_holders.start(
            self.host, self._systemd, {unit: self._folders[unit] for unit in outside}
        )
        limit_holders.stop(self._systemd, [s.name for s in settings if s.name not in outside])
        loaded = self._loaded([setting.name for setting in settings])
        services = [setting for setting in settings if setting.name in loaded]
        # A reload can harm GPU containers, so it comes only with an apply that someone asked for.
        if not self.context.is_update and any(self._slice_of(s.name) != s.slice for s in services):
            with pins.kept(self.host, self._pins, may_be_erased=False):
                self._systemd.reload()
                self._systemd.ask_to_start(*sorted({service.slice for service in services}))
                self._systemd.wait()
                if self.host.exists(cgroups.POOLS):
                    cpusets.enable_for_pools(self.host)
        for setting in settings:
            if (groups := self._groups(setting.name)) and not self._is_in_slice(setting):
                self._move_running(setting, groups)
        for finding in map(self.check, settings):
            if not finding.passes:
                self.note(finding.setting.section, f"{finding.setting.label}: {finding.cause}")
        return []

    def _write_drop_ins(self, settings: Sequence[PoolService]) -> None:
        entries = {
            s.name: {"given": [], **self.originals.get(s.name, {}), "slice": s.slice}
            for s in settings
        }
        self.journal.replace({**self.originals, **entries})
        texts = {}
        for setting in settings:
            if setting.drop_in_for != setting.name:
                service_files.remove(self.host, setting.name)
                continue
            instances = [s.name for s in settings if s.drop_in_for == setting.name]
            waits = not any(self._starts_before_tuned(n.replace("@.", "@x.")) for n in instances)
            texts[setting.name] = service_files.text_of(setting.slice, waits=waits)
            with self.attempt(setting.section, f"write the drop-in of {setting.name}"):
                service_files.write(self.host, setting.name, texts[setting.name])
            if not waits:
                message = "starts before TuneD, so at a boot it gets its pool's CPUs a little later"
                self.note(setting.section, f"{setting.name} {message}")
        with self.attempt(settings[0].section, f"write {service_files.LASTING}, for the next boot"):
            service_files.keep_for_boot(self.host, texts)

    def _starts_before_tuned(self, unit: str) -> bool:
        """Such a unit must not wait for TuneD, or systemd would drop a job to break the circle."""
        seen, pending = {unit}, [unit]
        while pending and TUNED_UNIT not in seen:
            name = pending.pop()
            if name not in self._started_after:
                self._started_after[name] = [*map(str, self._systemd.get(name, "Before"))]
            pending += [later for later in self._started_after[name] if later not in seen]
            seen.update(self._started_after[name])
        return TUNED_UNIT in seen

    def _move_running(self, setting: PoolService, groups: Sequence[Group]) -> None:
        host, entry = self.host, self.originals[setting.name]
        everything = affinity.unpinned(host)
        if not setting.cpus & everything:
            self._give_back(setting.name, entry)  # It may have had another pool.
            return
        if setting.name in self._pinned:
            return
        inherited = pack(tasks.requested_cpus(host, tasks.SYSTEMD))
        movable = {everything, *affinity.as_seen([inherited, *entry["given"]], everything)}
        masks = affinity.with_given(entry["given"], setting.cpus, everything)
        if masks != entry["given"]:
            threads = (pin for group in groups for pin in affinity.user_threads(host, group))
            pinned = (tasks.read(host, thread) for thread, cpus in threads if cpus not in movable)
            keys = {*entry.get("pinned", ()), *(task.key for task in pinned if task)}
            entry = {**entry, "given": masks, "pinned": sorted(keys)}
            self.journal.replace({**self.originals, setting.name: entry})
        self._move(groups, movable - {setting.cpus & everything}, entry, setting.cpus)

    def _move(
        self,
        groups: Sequence[Group],
        masks: Collection[CpuSet],
        entry: Mapping[str, Any],
        cpus: CpuSet,
    ) -> None:
        """A thread stays if its owner had pinned it, even to a mask that looks like ours."""
        evictions = self.context.journal_of(self, EvictionDriver.name).originals.values()
        keys = [
            *entry.get("pinned", ()),
            *(k for own in evictions for k in pinned_keys(self.host, own)),
        ]
        pinned = {task.id for key in keys if (task := tasks.find(self.host, key))}
        affinity.move(
            self.host, lambda: {*affinity.with_mask(self.host, groups, masks)} - pinned, cpus
        )

    def release(self, kept: Sequence[PoolService]) -> None:
        if not (stale := self.stale(kept)):
            return
        with self.attempt("rollback", "take services out of their pools"):
            pooled = {
                u: f
                for u, f in self._folders.items()
                if u in stale and self._is_in_a_pool(f, stale[u])
            }
            limit_holders.start(self.host, self._systemd, pooled)
            for unit, entry in stale.items():
                service_files.remove(self.host, unit)
                self._give_back(unit, entry)
            unread = {u: {**stale[u], "given": []} for u in self._in_need_of_reload(stale, kept)}
            with contextlib.suppress(JournalError):  # A full disk must not stop a rollback.
                self.journal.replace({**self.originals, **unread})
            if self.context.is_update:  # Their reload waits for an apply or a rollback.
                stale = {unit: stale[unit] for unit in stale.keys() - unread.keys()}
            elif unread:
                if kept:
                    self._write_drop_ins(kept)  # One reload then serves both.
                with pins.kept(self.host, self._pins, may_be_erased=False):
                    self._systemd.reload()
            limit_holders.stop(self._systemd, stale.keys() - pooled.keys())
            self.journal.forget(stale)

    def _is_in_a_pool(self, folder: str, entry: Mapping[str, Any]) -> bool:
        return folder.startswith((f"{cgroups.POOLS}/", f"{folder_of(entry['slice'])}/"))

    def _in_need_of_reload(
        self, stale: Mapping[str, Any], kept: Sequence[PoolService]
    ) -> list[str]:
        """An instance that has only stopped keeps its slice rightly, from its template."""
        wanted = {setting.name: setting.slice for setting in kept}
        return [
            unit
            for unit in self._loaded(stale)
            if self._slice_of(unit) == stale[unit]["slice"] != wanted.get(template_of(unit))
        ]

    def _give_back(self, unit: str, entry: Mapping[str, Any]) -> None:
        """Its threads get what a new service would. A cpuset may hide the mask that we gave."""
        host, inherited = self.host, tasks.requested_cpus(self.host, tasks.SYSTEMD)
        everything, masks = affinity.unpinned(host), entry["given"]
        given = {*affinity.as_seen(masks, everything), everything}
        if masks and (groups := self._groups(unit)):
            cpus = host.cpus(f"{CPU_FOLDER}/possible") if inherited >= everything else inherited
            self._move(groups, given, entry, cpus)
            pins.forget_masks(self._pins, {*map(cpuset.parse, masks)})

    def check(self, setting: PoolService) -> Finding:
        drop_in = service_files.read(self.host, setting.drop_in_for)
        if not drop_in.endswith(f"Slice={setting.slice}"):
            return Finding.of(setting, False, "no pool", "its drop-in under /run is missing")
        if self._is_in_slice(setting):
            return Finding(setting, State.OK, setting.wanted)
        is_read = not self._loaded([setting.name]) or self._slice_of(setting.name) == setting.slice
        step = "restart it" if is_read else "run systemctl daemon-reload, and restart it"
        if not (groups := self._groups(setting.name)):
            cause = "systemd has not read its drop-in; run systemctl daemon-reload"
            return Finding.of(setting, is_read, setting.wanted if is_read else "no pool", cause)
        holder = limit_holders.name_for(setting.name, self._folders[setting.name])
        if is_read and holder and holder not in self._holders:
            cause = f"{holder} keeps its own limits, and was stopped; apply the profile again"
            return Finding.of(setting, False, "no limits", cause)
        outside = {
            thread: cpus
            for group in groups
            for thread, cpus in cgroups.affinities(self.host, group)
            if not cpus <= setting.cpus
        }
        if not outside and not setting.is_memory_bound:
            cause = f"it has the pool's CPUs, and joins {setting.slice} when you {step}"
            return Finding(setting, State.OK, setting.wanted, cause)
        if not outside:
            cause = f"it waits for a restart to have its memory bound; {step}"
            return Finding(setting, State.RESTART, "the pool's CPUs", cause)
        cause = f"it waits for a restart to enter the pool; {step} when it suits you"
        if setting.name in self._pinned:
            cause += ", without a CPUAffinity= outside the pool"
        return Finding(setting, State.RESTART, f"CPUs {pack(union(outside.values()))}", cause)

    def _is_in_slice(self, setting: PoolService) -> bool:
        return self._folders.get(setting.name, "").startswith(f"{folder_of(setting.slice)}/")

    def _groups(self, unit: str) -> list[Group]:
        folder = self._folders.get(unit)
        return list(cgroups.walk(self.host, start=folder)) if folder else []

    def _loaded(self, units: Collection[str]) -> set[str]:
        """Gives those that are loaded. systemd reads each name as a glob with escapes."""
        return self._systemd.loaded(*(u.replace("\\", "?") for u in units if "@." not in u)) & {
            *units
        }

    def _slice_of(self, unit: str) -> str:
        return str(self._systemd.get(unit, "Slice", "Service"))

    @cached_property
    def _folders(self) -> dict[str, str]:
        return cgroups.service_folders(self.host)

    @cached_property
    def _holders(self) -> set[str]:
        return limit_holders.present(self._systemd)

    @cached_property
    def _pinned(self) -> list[str]:
        return unit_names.with_own_affinity(self.host)
