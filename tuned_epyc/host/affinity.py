"""Moves threads by their affinity, as taskset would. Their children inherit it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator

from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.cgroups import ROOT, Group
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.sysfs import online_cpus

# A thread that is born during a pass may have its parent's old mask.
_MOST_PASSES = 5


def unpinned(host: Host) -> CpuSet:
    """A thread that nobody has limited has these CPUs."""
    return host.cpus(f"{ROOT}/cpuset.cpus.effective") or online_cpus(host)


def user_threads(host: Host, group: Group) -> Iterator[tuple[int, CpuSet]]:
    """Gives the threads of user programs, with vhost's, which belong to their VM."""
    kernels = tasks.kernel_thread_ids(host) if group.folder == ROOT else set()
    for thread, cpus in cgroups.affinities(host, group):
        if thread not in kernels or ((task := tasks.read(host, thread)) and not task.is_kernel):
            yield thread, cpus


def with_mask(host: Host, groups: Iterable[Group], masks: Collection[CpuSet]) -> list[int]:
    return [n for group in groups for n, cpus in user_threads(host, group) if cpus in masks]


def move(host: Host, find: Callable[[], Iterable[int]], cpus: CpuSet) -> None:
    moved: set[int] = set()
    for _ in range(_MOST_PASSES):
        if not (threads := set(find()) - moved):
            return
        for thread in sorted(threads):
            with contextlib.suppress(OSError):  # It has ended, or its cpuset has none of them.
                host.set_affinity(thread, cpus)
        moved |= threads


def as_seen(masks: Iterable[str], everything: CpuSet) -> set[CpuSet]:
    """The kernel reports a mask without the CPUs that are offline or in a partition."""
    return {cpuset.parse(mask) & everything for mask in masks} - {frozenset()}


def with_given(masks: Iterable[str], cpus: CpuSet, everything: CpuSet) -> list[str]:
    """Adds a mask to a journal's list. Older kernels store it without its offline CPUs."""
    return sorted({*masks, pack(cpus), pack(cpus & everything)})
