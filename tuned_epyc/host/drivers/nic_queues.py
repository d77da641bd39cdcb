"""Writes the transmit maps of NICs, and moves their NAPI threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tuned_epyc.errors import some
from tuned_epyc.host import tasks
from tuned_epyc.host.drivers.base import Driver, Finding, ValueDriver
from tuned_epyc.host.tasks import Task
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.devices import link_with_index, transmit_map_files
from tuned_epyc.policy.settings import NapiThreads, TransmitMaps

_LIKE_KTHREADD = "like kthreadd"


class TransmitMapDriver(ValueDriver[TransmitMaps]):
    name = "transmit_maps"
    handles = (TransmitMaps,)

    def snapshot(self, setting: TransmitMaps) -> list[str]:
        return [pack(cpus) for cpus in self._read(setting.link)]

    def write(self, setting: TransmitMaps) -> None:
        self._set(setting.link, setting.maps)

    def restore(self, key: str, original: list[str]) -> None:
        """With another queue count, the link's driver has made new maps."""
        if (link := self._link(key)) and len(self._read(link)) == len(original):
            self._set(link, original)
            pairs = zip(original, self._read(link))
            self.context.wait_for_offline(union(cpuset.parse(old) - now for old, now in pairs))

    def value_of(self, key: str) -> str:
        return " ".join(map(pack, self._read(link))) if (link := self._link(key)) else ""

    def _link(self, key: str) -> str | None:
        return link_with_index(self.host, int(key.split()[1]))

    def check(self, setting: TransmitMaps) -> Finding:
        online = self.context.online
        for queue, (wanted, actual) in enumerate(zip(setting.maps, self._read(setting.link))):
            if actual & online != cpuset.parse(wanted) & online:
                cause = f"queue {queue} has CPUs {pack(actual) or 'none'}, not {wanted}"
                return Finding.of(setting, False, "others", cause)
        return Finding.of(setting, True, setting.wanted)

    def _read(self, link: str) -> list[CpuSet]:
        return [cpuset.parse_mask(self.host.read(f)) for f in transmit_map_files(self.host, link)]

    def _set(self, link: str, maps: Sequence[str]) -> None:
        for path, actual, wanted in zip(
            transmit_map_files(self.host, link), self._read(link), maps
        ):
            if actual != cpuset.parse(wanted):
                self.host.write(path, cpuset.mask(cpuset.parse(wanted)))


class NapiDriver(Driver[NapiThreads]):
    """The journal has the link and the earlier CPUs of each thread."""

    name = "napi_threads"
    handles = (NapiThreads,)

    def apply(self, settings: Sequence[NapiThreads]) -> list[NapiThreads]:
        for setting in settings:
            threads = list(self._threads(setting))
            self.journal.remember(
                {task.key: [setting.link, self._original(task)] for task, _ in threads}
            )
            for task, cpus in threads:
                with self.attempt(setting.section, f"move {task}"):
                    self._set(task, cpus)
        return []

    def stale(self, kept: Sequence[NapiThreads]) -> dict[str, list[str]]:
        links = {setting.link for setting in kept}
        return {key: entry for key, entry in self.originals.items() if entry[0] not in links}

    def restore(self, key: str, original: list[str]) -> None:
        if task := tasks.find(self.host, key):
            inherited = pack(tasks.requested_cpus(self.host, tasks.KTHREADD))
            cpus = self.context.restorable(
                inherited if original[1] == _LIKE_KTHREADD else original[1]
            )
            self._set(task, cpus)
            self.context.wait_for_offline(cpus - tasks.requested_cpus(self.host, task.id))

    def value_of(self, key: str) -> str:
        return tasks.requested_text(self.host, key)

    def check(self, setting: NapiThreads) -> Finding:
        astray = {}
        for task, cpus in self._threads(setting):
            with contextlib.suppress(ProcessLookupError):
                if not (actual := frozenset(self.host.affinity(task.id))) <= cpus:
                    astray[task] = actual
        actual_text = pack(union(astray.values())) if astray else setting.wanted
        return Finding.of(setting, not astray, actual_text, f"{some(astray)} may run elsewhere")

    def _original(self, task: Task) -> str:
        """A thread that was born or steered like kthreadd is to get what kthreadd gets back."""
        own, parents = (tasks.requested_cpus(self.host, n) for n in (task.id, tasks.KTHREADD))
        return _LIKE_KTHREADD if own == parents else pack(own)

    def _threads(self, setting: NapiThreads) -> Iterator[tuple[Task, CpuSet]]:
        """A driver numbers its NAPIs in the order of its queues. Any others get all their CPUs."""
        threads = tasks.napi_threads(self.host, setting.link)
        homes = [cpuset.parse(cpus) for cpus in setting.queues]
        for position, task in enumerate(threads):
            yield task, homes[position] if len(threads) == len(homes) else union(homes)

    def _set(self, task: Task, cpus: CpuSet) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.host.set_affinity(task.id, cpus)
