"""Gives new services the CPUAffinity= of system.conf, where the kernel drops it.

Before Linux 6.2 a task that enters a cpuset gets all its CPUs, and a pool turns cpusets on for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tuned_epyc.errors import some
from tuned_epyc.host import affinity, cgroups, cpusets, unit_names
from tuned_epyc.host.cgroups import Group
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.policy.settings import Inheritance


class InheritanceDriver(Driver[Inheritance]):
    """The journal has the run of each unit that was seen, since its threads may move themselves."""

    name = "inheritance"
    handles = (Inheritance,)

    def apply(self, settings: Sequence[Inheritance]) -> list[Inheritance]:
        for setting in settings:
            running, starting = unit_names.running(self.host), self.context.systemd.starting()
            for groups in self._new_services(setting).values():
                for group in groups:
                    find = partial(affinity.with_mask, self.host, [group], [group.cpus])
                    affinity.move(self.host, find, setting.cpus)
            seen = {unit: run for unit, run in running.items() if unit not in starting}
            self.journal.replace({setting.key: seen})
        return []

    def restore(self, key: str, original: object) -> None:
        """They keep what they would have had without us."""

    def check(self, setting: Inheritance) -> Finding:
        lacking = [
            unit
            for unit, groups in self._new_services(setting).items()
            if any(affinity.with_mask(self.host, [group], [group.cpus]) for group in groups)
        ]
        actual = "all" if lacking else setting.wanted
        return Finding.of(setting, not lacking, actual, f"{some(lacking)} has not got it")

    def _new_services(self, setting: Inheritance) -> dict[str, list[Group]]:
        host, seen = self.host, self.originals.get(setting.key)
        new = [
            unit for unit, run in unit_names.running(host).items() if run != (seen or {}).get(unit)
        ]
        if seen is None or not new or not cpusets.is_controller_on(host):
            return {}
        folders, pinned = cgroups.service_folders(host), unit_names.with_own_affinity(host)
        open_cpus = affinity.unpinned(host)
        return {
            unit: [
                group
                for group in cgroups.walk(host, start=folders[unit])
                if group.cpus & setting.cpus
                and group.cpus - setting.cpus
                and group.cpus <= open_cpus
            ]
            for unit in new
            if folders.get(unit, "").startswith(f"{cgroups.ROOT}/system.slice/")
            and unit not in pinned
        }
