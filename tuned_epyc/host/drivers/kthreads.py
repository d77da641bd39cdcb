"""Moves the kernel's own threads to housekeeping."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from tuned_epyc.errors import some
from tuned_epyc.host import tasks
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.host.tasks import Task
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.tree import NODE_FOLDER
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import KernelThreads


class KernelThreadDriver(Driver[KernelThreads]):
    name = "kernel_threads"
    handles = (KernelThreads,)

    def apply(self, settings: Sequence[KernelThreads]) -> list[KernelThreads]:
        for setting in settings:
            # One reading can skip a thread while others end.
            ids = tasks.kernel_thread_ids(self.host) | tasks.kernel_thread_ids(self.host)
            self._move(setting, ids)
        return []

    def _move(self, setting: KernelThreads, ids: Iterable[int]) -> None:
        threads = dict(self._threads(ids))
        living = {key: cpus for key, cpus in self.originals.items() if tasks.find(self.host, key)}
        found = {
            task.key: tasks.requested_cpus(self.host, task.id) or pack(cpus)
            for task, cpus in threads.items()
            if task.key not in living
        }
        self.journal.replace({**found, **living})
        is_only_for_newborns = not self.context.causes & (Cause.APPLY | Cause.CPU_HOTPLUG)
        for task, actual in threads.items():
            if is_only_for_newborns and task.key in living:
                continue
            # What belongs to one node, such as kswapd, stays on that node where it can.
            wanted = cpuset.parse(self.originals[task.key]) & setting.cpus & self.context.online
            wanted = wanted or setting.cpus
            if actual != wanted & self.context.online:
                with self.attempt(setting.section, f"move {task}"):
                    self._set(task, wanted)

    def release(self, kept: Sequence[KernelThreads]) -> None:
        if not kept:
            super().release(kept)

    def restore(self, key: str, original: str) -> None:
        if task := tasks.find(self.host, key):
            self._set(task, self.context.restorable(original))

    def check(self, setting: KernelThreads) -> Finding:
        threads = self._threads(tasks.kernel_thread_ids(self.host))
        outside = {
            task: cpus
            for task, cpus in threads
            if not cpus <= setting.cpus and not self._is_newborn(task, cpus)
        }
        cause = f"{some(outside)} may run outside housekeeping"
        return Finding.of(
            setting, not outside, pack(union(outside.values()) or setting.cpus), cause
        )

    def _is_newborn(self, task: Task, cpus: CpuSet) -> bool:
        """The kernel starts a thread on every CPU, or on a whole node, until the daemon's poll."""
        if not self.originals or task.key in self.originals:
            return False
        nodes = self.host.numbered(NODE_FOLDER, "node")
        defaults = (self.host.cpus(f"{NODE_FOLDER}/node{node}/cpulist") for node in nodes)
        return cpus == self.context.online or cpus in defaults

    def _threads(self, ids: Iterable[int]) -> Iterator[tuple[Task, CpuSet]]:
        for thread in sorted(ids):
            if task := tasks.movable_kernel_thread(self.host, thread):
                with contextlib.suppress(ProcessLookupError):
                    yield task, frozenset(self.host.affinity(thread))

    def _set(self, task: Task, cpus: CpuSet) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.host.set_affinity(task.id, cpus)
