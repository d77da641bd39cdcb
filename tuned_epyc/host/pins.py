"""Keeps the affinity that threads were given by their owners, on kernels that erase it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.journal import JournalError, JournalPart
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack

JOURNAL_PART = "pins"


@contextlib.contextmanager
def kept(host: Host, journal: JournalPart) -> Iterator[None]:
    """Around a change of cpusets. A pin that it cuts short stays in the journal, to come back."""
    if cgroups.keeps_pins(host):
        yield
        return
    pins = _scan(host, journal)
    with contextlib.suppress(JournalError):  # A full disk must not stop a rollback.
        journal.replace({key: pack(cpus) for key, cpus in pins.items()})
    try:
        yield
    finally:
        allowed = {
            thread: group.cpus
            for group in (cgroups.walk(host) if pins else ())
            for thread in host.get(f"{group.folder}/cgroup.threads").split()
        }
        back_in_full = []
        for key, cpus in pins.items():
            if task := tasks.find(host, key):
                with contextlib.suppress(OSError):  # It has ended, or none of its CPUs is allowed.
                    host.set_affinity(task.id, cpus)
            if not task or cpus < allowed.get(str(task.id), cpuset.NO_CPUS):
                back_in_full.append(key)
        journal.forget(back_in_full)


def _scan(host: Host, journal: JournalPart) -> dict[str, CpuSet]:
    earlier = journal.originals
    watched = {int(key.split()[0]) for key in earlier}
    pins = {}
    for group in cgroups.walk(host):
        for thread, cpus in cgroups.affinities(host, group):
            if cpus == group.cpus and thread not in watched:
                continue
            task = tasks.read(host, thread)
            if not task or not task.is_movable:
                continue
            before = cpuset.parse(earlier.get(task.key, ""))
            # Anything but what the kernel made of the earlier pin is its owner's new choice.
            if before and cpus in (before & group.cpus, group.cpus):
                pins[task.key] = before
            elif cpus != group.cpus:
                pins[task.key] = cpus
    return pins
