"""Compares the host with the last look at it, to find what may have disturbed a plan."""

from __future__ import annotations

import time

from tuned_epyc.host import cgroups, cpuset_partition, cpusets, kernel, pins, tasks, unit_names
from tuned_epyc.host.drivers import irqbalance
from tuned_epyc.host.drivers.eviction import roaming_threads
from tuned_epyc.host.events import WATCHED_FOLDERS
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.devices import has_new_vectors
from tuned_epyc.machine.source import read_machine
from tuned_epyc.machine.sysfs import read_topology
from tuned_epyc.policy import units
from tuned_epyc.policy.pending import Cause, Pending
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import POOLS_SLICE, Eviction, Inheritance, Slice

# Of one CPU. With the cpuset controller on, any CPU hotplug erases pins.
_SHARE_WITH_CPUSETS, _SHARE_WITHOUT = 0.01, 0.0005


class Lookout:
    def __init__(self, host: Host) -> None:
        self._host = host
        # The devices come with read_again, which goes before each plan.
        self._irqs, self.machine = host.entries("/proc/irq"), read_topology(host)
        self._threads = tasks.kernel_thread_ids(host)
        self._states: dict[str, str] = {}
        self._stamps: list[int | None] = []
        self._units = unit_names.running(host)
        self._is_one_starting = False
        self._slices: set[str] = set()
        self._erases_pins = not kernel.keeps_pins(host)
        self._has_cpusets = cpusets.is_controller_on(host)
        self._pins: set[tuple[int, CpuSet]] = set()
        self._last_scan, self._scan_seconds = time.monotonic(), 0.0

    def poll(self, plan: Plan) -> Cause:
        """No event tells of these. It runs every few seconds, so it must be cheap."""
        host, causes, watched = self._host, Cause.NONE, plan.disturbed_by
        # A device's reset, or a NIC that comes up in another namespace.
        if host.entries("/proc/irq") != self._irqs or any(
            has_new_vectors(host, device) for device in self.machine.devices
        ):
            causes |= Cause.RECHECK
        if Cause.IRQBALANCE_START in watched and irqbalance.has_started(host):
            causes |= Cause.IRQBALANCE_START
        # Without steering too, since a new NAPI thread is all that tells of threaded NAPI.
        before, self._threads = self._threads, tasks.kernel_thread_ids(host)
        if any(tasks.movable_kernel_thread(host, n) for n in self._threads - before):
            causes |= Cause.NEW_KERNEL_THREAD
        if Cause.CPUSET_CHANGE in watched:
            causes |= self._poll_pins() if self._erases_pins else Cause.NONE
            causes |= self._poll_slices(plan) | self._poll_units(plan)
        # A reload gives systemd the CPUAffinity= of system.conf again.
        for eviction in plan.of(Eviction):
            if not host.affinity(tasks.SYSTEMD) <= eviction.cpus and roaming_threads(
                host, eviction.cpus
            ):
                causes |= Cause.UNIT_CHANGE
        return causes

    def _poll_slices(self, plan: Plan) -> Cause:
        host = self._host
        names = [s.name for s in plan.of(Slice) if s.partition != "member" or s.name == POOLS_SLICE]
        states, self._states = self._states, {u: cpuset_partition.state(host, u) for u in names}
        slices, self._slices = self._slices, set(cgroups.slices(host, cgroups.POOLS))
        is_broken = any("invalid" in now for _, now in self._states.items() - states.items())
        # A slice that is no pool has no CPUs of its own, and so those of all pools.
        new = (f"{cgroups.folder_of(name)}/cpuset.cpus" for name in self._slices - slices)
        return Cause.CPUSET_CHANGE if is_broken or not all(map(host.get, new)) else Cause.NONE

    def _poll_units(self, plan: Plan) -> Cause:
        """Units come and go all day, so only those that the plan concerns count."""
        host = self._host
        stamps = [(stat := host.stat(folder)) and stat.st_mtime_ns for folder in WATCHED_FOLDERS]
        if stamps == self._stamps and not self._is_one_starting:
            return Cause.NONE
        self._stamps, before, self._units = stamps, self._units, unit_names.running(host)
        changed = {name for name, _ in before.items() ^ self._units.items()}
        causes = Cause.NONE
        for pool in (pool for pool in plan.of(Slice) if pool.partition == "root"):
            if {self._states[pool.name], cpuset_partition.kind_for(host, pool)} == {
                "root",
                "member",
            }:
                causes |= Cause.CPUSET_CHANGE
        is_watched = bool((changed or self._is_one_starting) and plan.of(Inheritance))
        # No event tells that a service's main process has followed its ExecStartPre=.
        self._is_one_starting = is_watched and bool(Systemd(host).starting())
        if is_watched:
            causes |= Cause.UNIT_CHANGE
        if any(glob.matches(name) for glob in units.globs_of(plan) for name in changed) or any(
            roaming_threads(host, eviction.cpus) for eviction in plan.of(Eviction)
        ):
            causes |= Cause.UNIT_CHANGE
        return causes

    def _poll_pins(self) -> Cause:
        """A look at every thread is slow on a large host, so it gets a share of the time."""
        causes, now = Cause.NONE, time.monotonic()
        share = _SHARE_WITH_CPUSETS if self._has_cpusets else _SHARE_WITHOUT
        if (now - self._last_scan) * share >= self._scan_seconds:
            used = time.thread_time()
            before, self._pins = self._pins, pins.present(self._host)
            self._last_scan, self._scan_seconds = now, time.thread_time() - used
            causes |= Cause.NONE if self._pins == before else Cause.NEW_PIN
        return causes | self._poll_controller()

    def _poll_controller(self) -> Cause:
        had_cpusets, self._has_cpusets = self._has_cpusets, cpusets.is_controller_on(self._host)
        return Cause.NONE if had_cpusets == self._has_cpusets else Cause.CPUSET_CHANGE

    def read_again(self) -> Pending:
        before = self.machine
        self._irqs, self.machine = self._host.entries("/proc/irq"), read_machine(self._host)
        epochs = {device.address: device.epoch for device in before.devices}
        causes = Cause.NONE if self.machine.cpus == before.cpus else Cause.CPU_HOTPLUG
        return Pending(
            causes | self._poll_controller() if self._erases_pins else causes,
            frozenset(d.address for d in self.machine.devices if epochs.get(d.address) != d.epoch),
        )
