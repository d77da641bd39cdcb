"""Applies a profile's sections, and keeps them true while the server changes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tuned_epyc.errors import HostError
from tuned_epyc.host import applied, tasks, tuner
from tuned_epyc.host.drivers.base import Finding
from tuned_epyc.host.events import Changes, Watcher
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine.devices import has_new_vectors
from tuned_epyc.machine.source import read_machine
from tuned_epyc.policy import planner
from tuned_epyc.policy.plan import Plan, Remark, Section
from tuned_epyc.policy.settings import (
    Confinement,
    Hugepages,
    KernelThreads,
    Route,
    Setting,
    Slice,
    SuspendedIrqbalance,
)


class Keeper:
    def __init__(
        self, host: Host, profile: str, sections: Sequence[Section], say: Callable[[Remark], None]
    ) -> None:
        self._host, self._sections, self._say = host, sections, say
        self._lock = threading.Lock()
        self._watcher: Watcher | None = None
        self._said: set[Remark] = set()
        self._needs_reload = self._is_reserving = False
        self._look()
        self._known_cpus = self._machine.cpus
        self._thread_ids = tasks.kernel_thread_ids(host)
        self.plan = planner.make_plan(profile, sections, self._machine, tuner.gather_facts(host))

    def hold(self, why: str) -> None:
        """Keeps the applied plan, since the sections cannot be trusted. Verify fails."""
        self._sections = ()
        self.plan = replace(
            applied.load(self._host) or self.plan, problems=(Remark("variables", why),)
        )

    def watch(self) -> None:
        """Call it before apply, so that nothing in between is missed."""
        if self._sections:
            self._watcher = Watcher(self._host, self._on_changes)

    def apply(self, problems: Iterable[Remark] = ()) -> None:
        with self._lock:
            self._apply(replace(self.plan, problems=(*self.plan.problems, *problems)))
        if self._watcher:
            self._watcher.start()  # It calls back at once, and so sees to the reload.
        else:
            self.refresh(Changes())

    def verify(self) -> tuple[list[Finding], Sequence[Remark]]:
        if watcher := self._watcher:
            watcher.settle()
        with self._lock:
            try:
                return tuner.check(self._host, self.plan.settings), self.plan.problems
            except HostError as error:
                return [], [Remark("journal", str(error))]

    def stop(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop()

    def refresh(self, changes: Changes) -> None:
        with self._lock:
            if changes.devices or changes.cpus or self._has_new_irqs():
                self._follow_hardware(changes)
            for setting in self._kernel_threads:
                self._adopt_threads(setting)
            if self._needs_reload:
                Systemd(self._host).reload()
                # Until now its mask did not hold.
                self._apply(self.plan, lambda setting: isinstance(setting, SuspendedIrqbalance))
                self._needs_reload = False
            if self._is_reserving:
                self._is_reserving = False
                self._apply(self.plan, lambda setting: isinstance(setting, Hugepages))

    def _on_changes(self, changes: Changes) -> None:
        try:
            self.refresh(changes)
        except Exception as error:  # noqa: BLE001 - The watcher must outlive any one event.
            self._report([Remark("hotplug", f"cannot follow a change: {error!r}")])

    def _has_new_irqs(self) -> bool:
        """No event tells of a device's reset, or of a NIC that comes up in another namespace."""
        return self._host.entries("/proc/irq") != self._irqs or any(
            has_new_vectors(self._host, device) for device in self._machine.devices
        )

    def _look(self) -> None:
        self._irqs = self._host.entries("/proc/irq")
        self._machine = read_machine(self._host)

    def _follow_hardware(self, changes: Changes) -> None:
        epochs = {device.address: device.epoch for device in self._machine.devices}
        self._look()
        plan = self._next_plan()
        renewed = {d.address for d in self._machine.devices if epochs.get(d.address) != d.epoch}
        before = {setting.key: setting for setting in self.plan.settings}
        # The kernel and some drivers reset affinities when a CPU comes or goes.
        all_cpus = changes.cpus or plan.layout != self.plan.layout

        def touch(setting: Setting) -> bool:
            """Only what the change can have upset. An administrator's own change stays."""
            old = before.get(setting.key)
            if all_cpus and isinstance(setting, (Route, KernelThreads, Slice, Confinement)):
                return True
            if isinstance(setting, Route) and isinstance(old, Route):
                has_moved = (old.irq, old.cpus) != (setting.irq, setting.cpus)
                return has_moved or setting.device in renewed
            return setting != old

        if plan != self.plan or renewed or changes.cpus:
            self._apply(plan, touch)

    def _next_plan(self) -> Plan:
        """Pools do not shift under running work, but for new CPUs or a device that they awaited."""
        plan = planner.reroute(self.plan, self._sections, self._machine)
        has_new_cpus = not self._machine.cpus <= self._known_cpus
        self._known_cpus |= self._machine.cpus
        if has_new_cpus or plan.problems:
            facts = tuner.gather_facts(self._host)
            fresh = planner.make_plan(plan.profile, self._sections, self._machine, facts)
            if has_new_cpus or fresh.layout.pools.keys() > plan.layout.pools.keys():
                return fresh
        return plan

    def _adopt_threads(self, setting: KernelThreads) -> None:
        ids = tasks.kernel_thread_ids(self._host)
        born, self._thread_ids = ids - self._thread_ids, ids
        if movable := [n for n in born if tasks.movable_kernel_thread(self._host, n)]:
            for note in tuner.move_kernel_threads(self._host, setting, movable):
                self._say(note)

    def _apply(self, plan: Plan, touch: Callable[[Setting], bool] | None = None) -> None:
        self.plan, notes, needs_reload, is_unfinished = tuner.apply(self._host, plan, touch)
        self._is_reserving |= is_unfinished
        self._needs_reload |= needs_reload
        self._kernel_threads = self.plan.of(KernelThreads)
        self._report([*self.plan.problems, *self.plan.notes, *notes])

    def _report(self, remarks: Sequence[Remark]) -> None:
        """Says what is new."""
        for remark in remarks:
            if remark not in self._said:
                self._say(remark)
        self._said = set(remarks)
