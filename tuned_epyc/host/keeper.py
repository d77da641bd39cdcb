"""Applies a profile's sections, and keeps them true while the server changes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from tuned_epyc.errors import EpycError, HostError
from tuned_epyc.host import applied, reconciler, tasks
from tuned_epyc.host.drivers.base import Finding
from tuned_epyc.host.events import Changes, Watcher
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine.devices import has_new_vectors
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.source import read_machine
from tuned_epyc.policy import following, planner
from tuned_epyc.policy.plan import Plan, Remark, Section
from tuned_epyc.policy.settings import (
    KernelThreads,
    Setting,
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
        self._needs_reload = False
        self._reserving: Collection[str] = ()  # The keys of the pools that are still growing.
        self._failure: Remark | None = None
        self._unfollowed = Changes()
        self._kernel_threads: list[KernelThreads] = []  # Saves each poll a search of the plan.
        self._irqs, self._machine = host.entries("/proc/irq"), read_machine(host)
        self._planned_cpus = self._machine.cpus
        self._thread_ids = tasks.kernel_thread_ids(host)
        self.plan = planner.make_plan(
            profile, sections, self._machine, reconciler.gather_facts(host)
        )

    def hold(self, why: str) -> None:
        """Keeps the applied plan, since the sections cannot be trusted. Verify fails."""
        self._sections = ()
        self.plan = replace(
            applied.load(self._host) or self.plan, problems=(Remark("variables", why),)
        )

    def watch(self) -> None:
        """Call it before apply, so that nothing in between is missed."""
        if self._sections:
            self._watcher = Watcher(self._host, self.keep_up)
            self._unfollowed.devices = True  # The machine was read before the watcher listened.

    def apply(self, problems: Iterable[Remark] = ()) -> None:
        with self._lock:
            self._apply(replace(self.plan, problems=(*self.plan.problems, *problems)))
        if self._watcher:
            self._watcher.start()  # It calls back at once, and so sees to the reload.
        else:
            self.keep_up(Changes())

    def verify(self) -> tuple[list[Finding], Sequence[Remark]]:
        if watcher := self._watcher:
            watcher.settle()
        with self._lock:
            problems = [*self.plan.problems, *filter(None, [self._failure])]
            try:
                return reconciler.check(self._host, self.plan.settings), problems
            except HostError as error:
                return [], [Remark("journal", str(error))]

    def stop(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop()

    def keep_up(self, changes: Changes) -> bool:
        """A step that fails is tried again next time, and fails verify until then.

        Returns whether there is more to do at once.
        """
        with self._lock:
            self._unfollowed.devices |= changes.devices
            self._unfollowed.cpus |= changes.cpus
            failure = None
            for step in (self._reload, self._follow_hardware, self._adopt_threads, self._reserve):
                try:
                    step()
                except Exception as error:  # noqa: BLE001 - The watcher must outlive any one event.
                    why = error if isinstance(error, EpycError) else repr(error)
                    failure = Remark("tuned-epyc", f"cannot keep the tuning up: {why}")
            if failure and failure != self._failure:
                self._say(failure)
            self._failure = failure
            return not failure and (bool(self._reserving) or self._needs_reload)

    def _reload(self) -> None:
        if self._needs_reload:
            Systemd(self._host).reload()
            try:  # Until now its mask did not hold.
                self._apply(self.plan, lambda setting: isinstance(setting, SuspendedIrqbalance))
            finally:
                self._needs_reload = False

    def _reserve(self) -> None:
        if keys := self._reserving:
            self._reserving = self._apply(self.plan, lambda setting: setting.key in keys)

    def _has_new_irqs(self) -> bool:
        """No event tells of a device's reset, or of a NIC that comes up in another namespace."""
        return self._host.entries("/proc/irq") != self._irqs or any(
            has_new_vectors(self._host, device) for device in self._machine.devices
        )

    def _follow_hardware(self) -> None:
        changes = self._unfollowed
        changes.devices = changes.devices or changes.cpus or self._has_new_irqs()
        if changes.devices and self._sections:
            irqs, machine = self._host.entries("/proc/irq"), read_machine(self._host)
            cpus_changed = changes.cpus or machine.cpus != self._machine.cpus
            if cpus_changed or machine.devices != self._machine.devices:
                self._adapt_to(machine, cpus_changed=cpus_changed)
            self._irqs, self._machine, self._unfollowed = irqs, machine, Changes()

    def _adapt_to(self, machine: Machine, *, cpus_changed: bool) -> None:
        plan, planned_cpus = planner.reroute(self.plan, self._sections, machine), self._planned_cpus
        has_new_cpus = not machine.cpus <= planned_cpus
        if has_new_cpus or following.awaited(plan):
            fresh = planner.replan(
                plan, self._sections, machine, reconciler.gather_facts(self._host)
            )
            if has_new_cpus or following.ends_a_wait(fresh, plan):
                plan, planned_cpus = fresh, machine.cpus
        renewed = following.renewed_devices(self._machine, machine)
        cpus_changed |= plan.layout != self.plan.layout
        if plan != self.plan or renewed or cpus_changed:
            shifts = following.shifts(self.plan, plan)
            self._apply(plan, following.upset_by(self.plan, renewed, cpus_changed=cpus_changed))
            for shift in shifts:
                self._say(Remark("hotplug", shift))
        self._planned_cpus = planned_cpus

    def _adopt_threads(self) -> None:
        for setting in self._kernel_threads:
            ids = tasks.kernel_thread_ids(self._host)
            born = ids - self._thread_ids
            if movable := [n for n in born if tasks.movable_kernel_thread(self._host, n)]:
                for note in reconciler.move_kernel_threads(self._host, setting, movable):
                    self._say(note)
            self._thread_ids = ids

    def _apply(self, plan: Plan, touch: Callable[[Setting], bool] | None = None) -> Collection[str]:
        """Returns the keys of the pools that it left growing."""
        self.plan, notes, needs_reload, reserving = reconciler.apply(self._host, plan, touch)
        self._reserving = {*self._reserving, *reserving}
        self._needs_reload |= needs_reload
        self._kernel_threads = self.plan.of(KernelThreads)
        self._report([*self.plan.problems, *self.plan.notes, *notes])
        return reserving

    def _report(self, remarks: Sequence[Remark]) -> None:
        """Says what is new."""
        for remark in remarks:
            if remark not in self._said:
                self._say(remark)
        self._said = set(remarks)
