"""Keeps the affinity that threads were given by their owners, on kernels that erase it.

Such a kernel erases it at each change of a cpuset. We cause some of those. CPU hotplug and the
first service in a pool cause others without warning, so the journal always has the latest pins.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator

from tuned_epyc.host import cgroups, cpusets, kernel, tasks
from tuned_epyc.host.journal import JournalError, JournalPart
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.sysfs import offline_cpus

JOURNAL_PART = "pins"


def present(host: Host) -> set[tuple[int, CpuSet]]:
    """It leaves out the root cgroup, whose pins only we can cause to be erased."""
    groups = (group for group in cgroups.walk(host) if group.folder != cgroups.ROOT)
    found = (pin for group in groups for pin in cgroups.affinities(host, group, pinned=True))
    inherited = tasks.requested_cpus(host, tasks.SYSTEMD)  # Under evict, every new thread has it.
    return {(thread, cpus) for thread, cpus in found if cpus != inherited}


@contextlib.contextmanager
def kept(
    host: Host, journal: JournalPart, *, may_be_erased: bool, may_be_cut: bool = False
) -> Iterator[None]:
    """Goes around a change of cpusets. A pin that it cuts short comes back when it can.

    The flags say what the kernel may have done since the last scan. All else is an owner's doing.
    """
    if kernel.keeps_pins(host):
        yield
        return
    had_cpusets = cpusets.is_controller_on(host)
    pins = _scan(host, journal, may_be_erased, may_be_cut)
    if had_cpusets != cpusets.is_controller_on(host):  # A pool's first service has just started.
        pins = {**pins, **_scan(host, journal, True, may_be_cut)}
    with contextlib.suppress(JournalError):  # A full disk must not stop a rollback.
        journal.replace({key: pack(cpus) for key, cpus in pins.items()})
    try:
        yield
    finally:
        in_root = host.get(f"{cgroups.ROOT}/cgroup.threads").split()
        allowed = host.cpus(f"{cgroups.ROOT}/cpuset.cpus.effective")
        settled = []
        for key, cpus in pins.items():
            if (task := tasks.find(host, key)) and tasks.requested_cpus(host, task.id) != cpus:
                with contextlib.suppress(OSError):  # It has ended, or none of its CPUs is allowed.
                    host.set_affinity(task.id, cpus)
            if not task or (cpus < allowed and str(task.id) in in_root):
                settled.append(key)
        journal.forget(settled)


def forget_kernel_threads(host: Host, journal: JournalPart) -> None:
    """Only a partition erases their pins, and those may be our own steering."""
    journal.forget(
        key for key in journal.originals if (task := tasks.find(host, key)) and task.is_kernel
    )


def forget_masks(journal: JournalPart, masks: Container[CpuSet]) -> None:
    """These masks were ours, and must not come back as pins. A scan finds any that were not."""
    journal.forget(key for key, cpus in journal.originals.items() if cpuset.parse(cpus) in masks)


def forget_all_that_is_back(host: Host, journal: JournalPart) -> None:
    """Linux 5.10 drops the offline CPUs from a pin, so that one waits for them."""
    offline = offline_cpus(host)
    journal.forget(
        key
        for key, cpus in journal.originals.items()
        if not (task := tasks.find(host, key))
        or cpuset.parse(cpus) & offline <= tasks.requested_cpus(host, task.id)
    )


def _scan(
    host: Host, journal: JournalPart, may_be_erased: bool, may_be_cut: bool
) -> dict[str, CpuSet]:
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
            is_erased = cpus == group.cpus and may_be_erased
            is_cut = cpus < before and may_be_cut
            # Anything but what the kernel made of the earlier pin is its owner's new choice.
            if before and (is_erased or is_cut or cpus == (before & group.cpus or group.cpus)):
                pins[task.key] = before
            elif cpus != group.cpus:
                pins[task.key] = tasks.requested_cpus(host, thread) or cpus
    return pins
