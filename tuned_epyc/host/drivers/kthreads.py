"""Moves the kernel's own threads to housekeeping."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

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
        moves_all = self.context.causes & (Cause.APPLY | Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE)
        for setting in settings:
            threads, known = dict(self._threads(setting.except_napi_of)), self.originals
            seen = {task.key for task in threads}  # Each needs its original, even if it ends now.
            living = {k: cpus for k, cpus in known.items() if k in seen or tasks.find(self.host, k)}
            self.journal.replace({**self._newcomers(threads), **living})
            for task, actual in threads.items():
                # What belongs to one node, such as kswapd, stays on that node where it can.
                wanted = cpuset.parse(self.originals[task.key]) & setting.cpus & self.context.online
                wanted = wanted or setting.cpus
                # A mask that nobody has set would be lost when a partition is made.
                if task.key not in known or (moves_all and actual != wanted & self.context.online):
                    with self.attempt(setting.section, f"move {task}"):
                        self._set(task, wanted)
        return []

    def release(self, kept: Sequence[KernelThreads]) -> None:
        # These were born since the daemon last looked.
        if not kept and self._parent_original and not self.is_waiting:
            self.journal.remember(self._newcomers(dict(self._threads(()))), must_save=False)
        super().release(kept)

    def stale(self, kept: Sequence[KernelThreads]) -> dict[str, str]:
        return {} if kept else dict(self.originals)

    def value_of(self, key: str) -> str:
        return tasks.requested_text(self.host, key)

    def restore(self, key: str, original: str) -> None:
        # The kernel may bind a new thread just after we have seen it.
        if (task := tasks.find(self.host, key)) and task.is_movable:
            self._set(task, self.context.restorable(original))
            lacking = cpuset.parse(original) - tasks.requested_cpus(self.host, task.id)
            self.context.wait_for_offline(lacking)

    def check(self, setting: KernelThreads) -> Finding:
        outside = {
            task: cpus
            for task, cpus in self._threads(setting.except_napi_of)
            if not cpus <= setting.cpus and not self._is_newborn(task, cpus)
        }
        cause = f"{some(outside)} may run outside housekeeping"
        return Finding.of(
            setting, not outside, pack(union(outside.values()) or setting.cpus), cause
        )

    def _newcomers(self, threads: Mapping[Task, CpuSet]) -> dict[str, str]:
        """Gives the original of each thread that the journal lacks.

        From Linux 6.2 on, a new thread inherits our steering from kthreadd. Without that, it would
        have had kthreadd's original CPUs, or all those of its node.
        """
        unsteered: dict[CpuSet, str] = {}
        if original := self._parent_original:
            steered = frozenset(self.host.affinity(tasks.KTHREADD))
            unsteered = {steered & n: pack(cpuset.parse(original) & n or n) for n in self._nodes}
            unsteered[steered] = original
        return {
            task.key: unsteered.get(cpus) or pack(tasks.requested_cpus(self.host, task.id) or cpus)
            for task, cpus in threads.items()
            if task.key not in self.originals
        }

    @property
    def _parent_original(self) -> str:
        parent = tasks.read(self.host, tasks.KTHREADD)
        return str(self.originals.get(parent.key, "")) if parent else ""

    def _is_newborn(self, task: Task, cpus: CpuSet) -> bool:
        """The kernel starts a thread on every CPU, or on a whole node, until the daemon's poll."""
        is_new = bool(self.originals) and task.key not in self.originals
        return is_new and (cpus == self.context.online or cpus in self._nodes)

    @cached_property
    def _nodes(self) -> list[CpuSet]:
        nodes = self.host.numbered(NODE_FOLDER, "node")
        return [self.host.cpus(f"{NODE_FOLDER}/node{node}/cpulist") for node in nodes]

    def _threads(self, except_napi_of: Sequence[str]) -> Iterator[tuple[Task, CpuSet]]:
        # One reading can skip a thread while others end.
        ids = tasks.kernel_thread_ids(self.host) | tasks.kernel_thread_ids(self.host)
        ids -= {task.id for link in except_napi_of for task in tasks.napi_threads(self.host, link)}
        for thread in sorted(ids):
            if task := tasks.movable_kernel_thread(self.host, thread):
                with contextlib.suppress(ProcessLookupError):
                    yield task, frozenset(self.host.affinity(thread))

    def _set(self, task: Task, cpus: CpuSet) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.host.set_affinity(task.id, cpus)
