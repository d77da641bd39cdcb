"""Applies a profile, and keeps it true while the server changes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tuned_epyc.errors import EpycError, HostError
from tuned_epyc.host import facts, plans, reconciler
from tuned_epyc.host.drivers.base import Finding
from tuned_epyc.host.drivers.channels import QueueDriver
from tuned_epyc.host.events import Watcher
from tuned_epyc.host.journal import JOURNAL, LOCK, locked, write_again
from tuned_epyc.host.lookout import Lookout
from tuned_epyc.host.system import Host
from tuned_epyc.policy.pending import EVERYTHING, Cause, Pending
from tuned_epyc.policy.plan import NO_PLAN, Plan, Problem, Profile, Remark
from tuned_epyc.policy.planner import make_plan
from tuned_epyc.policy.settings import CpuSetting, Hugepages, Queues, SuspendedIrqbalance

_SELF = "tuned-epyc"


def _lacks_journal(host: Host) -> bool:
    with contextlib.suppress(HostError):
        if (plan := plans.applied(host)) and not plan.failures and not host.exists(JOURNAL):
            return _needs_journal(plan)
    return False


def _needs_journal(plan: Plan) -> bool:
    return any(isinstance(s, (CpuSetting, Hugepages, SuspendedIrqbalance)) for s in plan.settings)


class Keeper:
    def __init__(self, host: Host, profile: Profile, say: Callable[[object], None]) -> None:
        self._host, self._profile, self._say = host, profile, say
        self._lock = threading.Lock()
        self._watcher: Watcher | None = None
        self._said: set[Remark | Problem] = set()
        self._lookout = Lookout(host)
        # Memory that comes free later is no reason to reserve what the apply refused.
        self._page_room = facts.page_room(host, self._lookout.machine)
        self._pending = EVERYTHING
        self.plan = NO_PLAN
        # It is a copy of the journal, or None if that was lost while no daemon had one.
        self._journal: str | None = None if _lacks_journal(host) else ""

    def preview(self) -> Plan:
        """Plans as an apply would, and changes nothing."""
        self._lookout.read_again()
        return self._plan_after(self._previous())

    def apply(self, *, watch: bool = False) -> None:
        try:
            if watch:
                self._watcher = Watcher(self._host, self.keep_up)  # It listens from here on.
        finally:
            self.keep_up()
        if self._watcher:
            self._watcher.start()  # It calls back at once.
        if self._pending.keys:
            advice = "with daemon=0 no more pages are reserved; start TuneD again, or add epyc-boot"
            self._say(Remark(_SELF, "reserving goes on" if self._watcher else advice))

    def verify(self) -> tuple[list[Finding], Sequence[Problem]]:
        if watcher := self._watcher:
            watcher.settle()
        with self._lock:
            try:
                problems = [*self.plan.problems, *self._faults()]
                return reconciler.check(self._host, self.plan.settings), problems
            except HostError as error:
                return [], [Problem.of("journal", error)]

    def _faults(self) -> Iterator[Problem]:
        again = "apply the profile again"
        if self._watcher and not self._watcher.is_alive:
            yield Problem.of(
                _SELF, HostError(f"nothing follows devices and CPUs any more; {again}")
            )
        if self._has_lost_journal():
            yield Problem.of(_SELF, HostError(f"{JOURNAL} is gone, and is not written again yet"))
        elif not plans.is_applied(self._host) and not self.plan.failures:
            yield Problem.of(
                _SELF, HostError(f"the tuning was undone behind TuneD's back; {again}")
            )
        elif self._journal is None:
            lost = f"{JOURNAL} was deleted, so the original values are lost; reboot, or {again}"
            yield Problem.of(_SELF, HostError(f"{lost} to take today's values for them"))

    def stop(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop()
        with self._lock, contextlib.suppress(HostError):
            self._write_lost_journal()  # The rollback that follows needs it.
        self._journal = ""

    def _has_lost_journal(self) -> bool:
        """tuned-epyc restore removes the journal too, but with the plan and without the lock."""
        host = self._host
        is_restored = host.exists(LOCK) and not plans.is_applied(host)
        return bool(self._journal) and not host.exists(JOURNAL) and not is_restored

    def _write_lost_journal(self) -> None:
        if self._journal and self._has_lost_journal():
            plans.save_applied(self._host, self.plan)
            with locked(self._host):
                write_again(self._host, self._journal)
            self._say(Remark(_SELF, f"{JOURNAL} was deleted, and is written again"))

    def keep_up(self, events: Cause = Cause.NONE) -> bool:
        """What fails stays pending for the next call, and fails verify until then.

        Returns whether there is more to do at once.
        """
        with self._lock:
            try:
                self._pending |= Pending(events)
                self._write_lost_journal()
                self._pending |= Pending(self._lookout.poll(self.plan))
                if self._pending:
                    self._reconcile()
            except Exception as error:  # noqa: BLE001 - The watcher must outlive any one event.
                self._record(error if isinstance(error, EpycError) else HostError(repr(error)))
            return bool(self._pending) and not self.plan.failures

    def _reconcile(self) -> None:
        host = self._host
        with locked(host):
            if Cause.APPLY not in self._pending.causes and not plans.is_applied(host):
                self._pending = Pending()  # tuned-epyc restore has left nothing to keep up.
                return
            self._pending |= self._lookout.read_again()
            previous = self._previous()
            try:
                plan, notes, pending = self._converge(previous)
            finally:
                if self._journal is not None:
                    self._journal = host.get(JOURNAL) or (
                        self._journal if _needs_journal(self.plan) else ""
                    )
            plans.save_applied(host, plan)
            failed_before = self.plan.failures  # One that comes again is not said again.
            self.plan, self._pending = plan, pending
            self._say_what_is_new([*plan.problems, *plan.notes, *notes, *failed_before])
            self._remember()

    def _converge(self, previous: Plan) -> reconciler.Outcome:
        """A NIC gets other IRQs with its queues, so the plan is then made again."""
        plan = self._plan_after(previous)
        if plan.of(Queues) or previous.of(Queues):
            reconciler.converge(self._host, previous, plan, self._pending, [QueueDriver])
            self._pending |= self._lookout.read_again()
            plan = self._plan_after(previous)
        return reconciler.converge(self._host, previous, plan, self._pending)

    def _remember(self) -> None:
        try:
            plans.remember(self._host, self.plan, self._lookout.machine)
        except HostError:
            if self.plan.layout.pools:
                raise

    def _previous(self) -> Plan:
        def say(remark: Remark) -> None:
            self._say_what_is_new([*self._said, remark])

        return plans.previous(self._host, self._profile.name, self._lookout.machine, say)

    def _plan_after(self, previous: Plan) -> Plan:
        machine = self._lookout.machine
        plugins = self._profile.plugins | {section.plugin for section in previous.sections}
        known = replace(facts.gather(self._host, machine, plugins), page_room=self._page_room)
        return make_plan(self._profile, machine, known, previous)

    def _record(self, error: EpycError) -> None:
        """The failure is stored with the plan that is still in force, for status to show."""
        self._pending |= Pending(Cause.RECHECK)
        failure = Problem(_SELF, HostError.code, str(error))
        self._say_what_is_new([*self._said, failure])
        self.plan = self.plan.with_failures(failure)
        with contextlib.suppress(HostError), locked(self._host):
            if Cause.APPLY in self._pending.causes or plans.is_applied(self._host):
                in_force = replace(self._previous(), profile=self._profile.name)
                plans.save_applied(self._host, in_force.with_failures(failure))

    def _say_what_is_new(self, remarks: Sequence[Remark | Problem]) -> None:
        for remark in remarks:
            if remark not in self._said:
                self._say(remark)
        self._said = set(remarks)
