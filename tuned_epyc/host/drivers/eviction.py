"""Moves unpinned processes to housekeeping. Moving systemd makes new services start there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuned_epyc.errors import HostError, some
from tuned_epyc.host import affinity, cgroups, config_files, pins, tasks, unit_names
from tuned_epyc.host.cgroups import Group
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.policy.settings import Eviction


def _open_groups(host: Host, everything: CpuSet) -> list[Group]:
    """Gives the cgroups with all CPUs. A cpuset that leaves some out is a pin by its owner."""
    groups = cgroups.walk(host, skip=[cgroups.POOLS])
    return [group for group in groups if group.cpus >= everything or not group.cpus]


def roaming_threads(host: Host, housekeeping: CpuSet) -> list[int]:
    everything = affinity.unpinned(host)
    usual = everything, config_files.manager_affinity(host) & everything
    masks = [cpus for cpus in usual if not cpus <= housekeeping]
    return affinity.with_mask(host, _open_groups(host, everything), masks)


def pinned_keys(host: Host, entry: Mapping[str, Any]) -> list[str]:
    """Gives the threads of a journal's entry that their owners had pinned."""
    everything = affinity.unpinned(host)
    return [key for key, cpus in entry["own"].items() if not everything <= cpuset.parse(cpus)]


class EvictionDriver(Driver[Eviction]):
    """A thread is known by its mask, so that the journal need not list thousands.

    It has systemd's own mask, each mask that we have given since, and the original of the threads
    that would be misread: those that had one of our masks already, and those that had more.
    """

    name = "eviction"
    handles = (Eviction,)
    shared_parts = (pins.JOURNAL_PART,)

    def apply(self, settings: Sequence[Eviction]) -> list[Eviction]:
        for setting in settings:
            with self.attempt(setting.section, "move processes to housekeeping"):
                self._evict(setting)
        return []

    def _evict(self, setting: Eviction) -> None:
        host, everything = self.host, affinity.unpinned(self.host)
        entry = self.originals.get(setting.key) or {
            "usual": self._mask_of_systemd(),
            "given": [],
            "own": {},
        }
        usual = cpuset.parse(entry["usual"])
        target = usual & setting.cpus if usual & setting.cpus & everything else setting.cpus
        given = affinity.as_seen(entry["given"], everything)
        # Under a CPUAffinity= in system.conf, a thread with every CPU has asked for them.
        unusual = {target & everything, everything} - {usual & everything} - given
        own = {key: cpus for key, cpus in entry["own"].items() if tasks.find(host, key)}
        if pack(target) not in entry["given"]:
            for thread in affinity.with_mask(host, _open_groups(host, everything), unusual):
                if task := tasks.read(host, thread):
                    own.setdefault(task.key, pack(tasks.requested_cpus(host, thread)))
        masks = affinity.with_given(entry["given"], target, everything)
        self.journal.replace({setting.key: {**entry, "given": masks, "own": own}})

        movable = {everything, usual & everything, *given} - {target & everything}
        pinned = {int(key.split()[0]) for key in pinned_keys(host, {"own": own})}
        affinity.move(
            host,
            lambda: set(affinity.with_mask(host, _open_groups(host, everything), movable)) - pinned,
            target,
        )

    def _mask_of_systemd(self) -> str:
        """Gives it as it was asked for, although a cpuset or an offline CPU may narrow it now."""
        own, everything = (
            tasks.requested_cpus(self.host, tasks.SYSTEMD),
            affinity.unpinned(self.host),
        )
        possible = self.host.cpus(f"{CPU_FOLDER}/possible")
        is_free = own >= everything
        return pack((config_files.manager_affinity(self.host) or possible) if is_free else own)

    def restore(self, key: str, original: dict[str, Any]) -> None:
        host, everything = self.host, affinity.unpinned(self.host)
        usual = cpuset.parse(original["usual"])
        own = {
            task.id: cpus for k, cpus in original["own"].items() if (task := tasks.find(host, k))
        }
        # Older kernels drop the CPUs that are offline, so a later round must know this mask too.
        masks = affinity.with_given(original["given"], usual & everything, everything)
        self.journal.journal.put(self.name, {key: {**original, "given": masks}}, must_save=False)
        given = affinity.as_seen(masks, everything)
        pinned = [
            u for u in unit_names.with_own_affinity(host) if self._own_pin(u) & everything in given
        ]

        evicted = set(self._evicted(given, pinned))
        for thread in evicted & own.keys():
            affinity.move(host, [thread].copy, self.context.restorable(own[thread]))
        affinity.move(
            host,
            lambda: set(self._evicted(given, pinned)) - own.keys(),
            self.context.restorable(original["usual"]),
        )
        ours = {*map(cpuset.parse, masks), *given}
        pins.forget_masks(self.context.journal_of(self, pins.JOURNAL_PART), ours)
        lacking = usual - tasks.requested_cpus(host, tasks.SYSTEMD)
        self.context.wait_for_offline(lacking)

    def _own_pin(self, unit: str) -> CpuSet:
        with contextlib.suppress(HostError):  # It is a template, or its file is broken.
            return self.context.systemd.affinity_of(unit)
        return NO_CPUS

    def _evicted(self, given: set[CpuSet], pinned: Sequence[str]) -> Iterator[int]:
        """Finds the threads that have one of our masks, or as much of it as their cpuset shows."""
        for group in cgroups.walk(self.host):
            if os.path.basename(group.folder) not in pinned:
                limit = group.cpus or self.context.online
                yield from affinity.with_mask(
                    self.host, [group], {m & limit or limit for m in given}
                )

    def value_of(self, key: str) -> str:
        return ""  # A thread whose owner has set it since has none of our masks.

    def check(self, setting: Eviction) -> Finding:
        threads = roaming_threads(self.host, setting.cpus)
        found = [task for thread in threads[:100] if (task := tasks.read(self.host, thread))]
        cause = f"{some(found, 4)} may run on the pools"
        actual = affinity.unpinned(self.host) if found else setting.cpus
        return Finding.of(setting, not found, pack(actual), cause)
