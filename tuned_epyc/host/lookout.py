"""Compares the host with the last look at it, to find what may have disturbed a plan."""

from __future__ import annotations

from tuned_epyc.host import tasks
from tuned_epyc.host.drivers import irqbalance
from tuned_epyc.host.system import Host
from tuned_epyc.machine.devices import has_new_vectors
from tuned_epyc.machine.source import read_machine
from tuned_epyc.policy.pending import Cause, Pending


class Lookout:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._irqs, self.machine = host.entries("/proc/irq"), read_machine(host)
        self._threads = tasks.kernel_thread_ids(host)

    def poll(self, watched: Cause) -> Cause:
        """No event tells of these. It runs every few seconds, so it must be cheap."""
        host, causes = self._host, Cause.NONE
        # A device's reset, or a NIC that comes up in another namespace.
        if host.entries("/proc/irq") != self._irqs or any(
            has_new_vectors(host, device) for device in self.machine.devices
        ):
            causes |= Cause.RECHECK
        if Cause.IRQBALANCE_START in watched and irqbalance.has_started(host):
            causes |= Cause.IRQBALANCE_START
        if Cause.NEW_KERNEL_THREAD in watched:
            before, self._threads = self._threads, tasks.kernel_thread_ids(host)
            if any(tasks.movable_kernel_thread(host, n) for n in self._threads - before):
                causes |= Cause.NEW_KERNEL_THREAD
        return causes

    def read_again(self) -> Pending:
        before = self.machine
        self._irqs, self.machine = self._host.entries("/proc/irq"), read_machine(self._host)
        epochs = {device.address: device.epoch for device in before.devices}
        return Pending(
            Cause.NONE if self.machine.cpus == before.cpus else Cause.CPU_HOTPLUG,
            frozenset(d.address for d in self.machine.devices if epochs.get(d.address) != d.epoch),
        )
