"""Walks a plan through the drivers. Apply, verify, status and rollback all come through here."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host import plans
from tuned_epyc.host.drivers.base import Context, Driver, Finding, State
from tuned_epyc.host.drivers.boot import BootDriver
from tuned_epyc.host.drivers.cache import CacheDriver
from tuned_epyc.host.drivers.channels import QueueDriver
from tuned_epyc.host.drivers.eviction import EvictionDriver
from tuned_epyc.host.drivers.hugepages import HugepageDriver
from tuned_epyc.host.drivers.inheritance import InheritanceDriver
from tuned_epyc.host.drivers.irqbalance import IrqbalanceDriver
from tuned_epyc.host.drivers.irqs import IrqDriver
from tuned_epyc.host.drivers.knobs import KnobDriver
from tuned_epyc.host.drivers.kthreads import KernelThreadDriver
from tuned_epyc.host.drivers.masks import MaskDriver
from tuned_epyc.host.drivers.nic_queues import NapiDriver, TransmitMapDriver
from tuned_epyc.host.drivers.power import PowerDriver
from tuned_epyc.host.drivers.quiet import DeadlineServerDriver, QuietKnobDriver, WatchdogDriver
from tuned_epyc.host.drivers.services import ServiceDriver
from tuned_epyc.host.drivers.slices import SliceDriver
from tuned_epyc.host.journal import locked
from tuned_epyc.host.system import APPLIED_PLAN, Host
from tuned_epyc.policy.pending import EVERYTHING, Cause, Pending
from tuned_epyc.policy.plan import NO_PLAN, Plan, Problem, Remark
from tuned_epyc.policy.settings import Confinement, Setting, Slice

# They apply in this order, and release in reverse. irqbalance stops before IRQs move. Kernel
# threads move meanwhile: before a partition can reset them, and back after it is gone.
DRIVERS: Sequence[type[Driver[Any]]] = (
    KnobDriver,
    HugepageDriver,
    IrqbalanceDriver,
    QueueDriver,
    NapiDriver,
    KernelThreadDriver,
    IrqDriver,
    TransmitMapDriver,
    MaskDriver,
    QuietKnobDriver,
    DeadlineServerDriver,
    SliceDriver,
    ServiceDriver,
    InheritanceDriver,
    EvictionDriver,
    WatchdogDriver,
    PowerDriver,
    CacheDriver,
    BootDriver,
)


class Outcome(NamedTuple):
    plan: Plan  # As it was applied.
    notes: list[Remark]
    pending: Pending


def converge(
    host: Host,
    previous: Plan,
    plan: Plan,
    pending: Pending = EVERYTHING,
    kinds: Sequence[type[Driver[Any]]] = DRIVERS,
) -> Outcome:
    """Restores what the plan no longer wants, and writes what is new or was disturbed.

    The caller holds the journal's lock.
    """
    if plan.layout != previous.layout:
        pending |= Pending(Cause.CPU_HOTPLUG)
    context = Context(host, pending)
    drivers = [kind(context) for kind in kinds]
    before = {setting.key: setting for setting in previous.settings}
    amended: dict[str, Setting] = {}
    for driver in reversed(drivers):
        driver.release(_own(driver, plan.settings))
    for driver in drivers:
        own = _own(driver, plan.settings)
        due = [s for s in own if s.is_disturbed(pending) or s.differs_from(before.get(s.key))]
        settings = own if due and driver.needs_all_settings else due
        amended.update({setting.key: setting for setting in driver.apply(settings)})
    plan = replace(plan, settings=tuple(amended.get(s.key, s) for s in plan.settings))
    failures = [Problem(section, HostError.code, message) for section, message in context.failures]
    again = Pending(Cause.RECHECK if failures else Cause.NONE, keys=frozenset(context.unfinished))
    return Outcome(plan.with_failures(*plan.failures, *failures), context.notes, again)


def converge_slices(host: Host) -> None:
    """Does at once what the daemon would do a moment after a pool or work across pools starts."""
    with locked(host):
        plan = plans.applied(host) or NO_PLAN  # The caller's may be older than a rollback.
        driver = SliceDriver(Context(host, Pending(Cause.CPUSET_CHANGE)))
        driver.apply([s for s in plan.settings if isinstance(s, (Slice, Confinement))])


def restore(
    host: Host, keep: Collection[str] = (), *, unless_applied: bool = False
) -> list[Remark]:
    """Restores all that the plugins not named in keep have changed. Returns what went wrong."""
    with locked(host):
        if unless_applied and plans.is_applied(host):
            return []
        context = Context(host)
        if not keep:
            host.remove(APPLIED_PLAN)
        for kind in reversed(DRIVERS):
            if kind.handles[0].plugin not in keep:
                kind(context).release(())
    return [*context.notes, *context.failures]


def check(host: Host, settings: Sequence[Setting]) -> list[Finding]:
    context = Context(host)
    drivers = {kind: driver for driver in (d(context) for d in DRIVERS) for kind in driver.handles}
    return [_check(drivers[type(setting)], setting) for setting in settings]


def _check(driver: Driver[Any], setting: Setting) -> Finding:
    try:
        return driver.check(setting)
    except PermissionError as error:
        return Finding(setting, State.UNREADABLE, "unknown", f"{error.filename}: {error.strerror}")
    except (OSError, HostError) as error:
        return Finding(setting, State.DRIFT, "unknown", str(error))


def _own(driver: Driver[Any], settings: Iterable[Setting]) -> list[Setting]:
    return [setting for setting in settings if type(setting) in driver.handles]
