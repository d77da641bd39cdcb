"""Walks a plan through the drivers. Apply, verify, status and rollback all come through here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tuned_epyc.errors import HostError
from tuned_epyc.host import applied, cgroups
from tuned_epyc.host.drivers.base import Context, Driver, Finding, State
from tuned_epyc.host.drivers.files import BootDriver, KnobDriver, MaskDriver
from tuned_epyc.host.drivers.hugepages import HugepageDriver, by_pool
from tuned_epyc.host.drivers.irqbalance import IrqbalanceDriver
from tuned_epyc.host.drivers.irqs import IrqDriver
from tuned_epyc.host.drivers.kthreads import KernelThreadDriver
from tuned_epyc.host.drivers.slices import SliceDriver
from tuned_epyc.host.journal import Journal, JournalError, locked
from tuned_epyc.host.system import Host
from tuned_epyc.machine import memory
from tuned_epyc.policy.plan import Facts, Plan, Remark
from tuned_epyc.policy.settings import KernelThreads, Setting

# irqbalance stops before IRQs move. Kernel threads move before a partition can reset them, and
# come back after it is gone.
DRIVERS: Sequence[type[Driver[Any]]] = (
    KnobDriver,
    HugepageDriver,
    IrqbalanceDriver,
    IrqDriver,
    MaskDriver,
    KernelThreadDriver,
    SliceDriver,
    BootDriver,
)


def gather_facts(host: Host) -> Facts:
    previous, originals = None, {}
    with contextlib.suppress(HostError):  # Without it, IRQs are merely spread anew.
        previous = applied.load(host)
    with contextlib.suppress(JournalError):  # Apply and verify report it.
        originals = by_pool(Journal(host).of(HugepageDriver.name))
    return Facts(
        has_slices=cgroups.has_slices(host),
        has_per_node_boot_pages=host.kernel_is_at_least(5, 16),
        available=memory.available(host),
        original_pages=originals,
        previous=previous,
    )


def apply(
    host: Host, plan: Plan, touch: Callable[[Setting], bool] = lambda _: True
) -> tuple[Plan, list[Remark]]:
    """Restores what the plan no longer wants, then writes the settings that touch picks.

    Returns the plan as it was applied, and what the drivers have to say.
    """
    amended: dict[str, Setting] = {}
    notes: list[Remark] = []
    try:
        with locked(host):
            context = Context(host)
            notes = context.notes
            drivers = [kind(context) for kind in DRIVERS]
            _release(drivers, plan.settings)
            try:
                for driver in drivers:
                    settings = list(filter(touch, _own(driver, plan.settings)))
                    amended.update({setting.key: setting for setting in driver.apply(settings)})
            finally:
                for driver in drivers:
                    driver.finish()
    except JournalError as error:
        if (problem := Remark("journal", str(error))) not in plan.problems:
            plan = replace(plan, problems=(*plan.problems, problem))
    plan = replace(plan, settings=tuple(amended.get(s.key, s) for s in plan.settings))
    try:
        applied.save(host, plan)
    except OSError as error:
        host.remove(applied.PLAN)
        problem = Remark("journal", f"cannot write {applied.PLAN}: {error.strerror}")
        plan = replace(plan, problems=(*plan.problems, problem))
    return plan, notes


def move_kernel_threads(host: Host, setting: KernelThreads, ids: Iterable[int]) -> list[Remark]:
    with locked(host):
        context = Context(host)
        KernelThreadDriver(context).move(setting, ids)
    return context.notes


def restore(host: Host, keep: Collection[str] = ()) -> list[Remark]:
    """Restores all that the plugins not named in keep have changed. Returns what went wrong."""
    with locked(host):
        context = Context(host)
        drivers = [kind(context) for kind in DRIVERS if kind.handles[0].plugin not in keep]
        if not keep:
            host.remove(applied.PLAN)
        _release(drivers, ())
        for driver in drivers:
            driver.finish()
    return context.notes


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


def _release(drivers: Sequence[Driver[Any]], kept: Sequence[Setting]) -> None:
    """In reverse, but irqbalance is unmasked first, so that one reload of systemd serves all."""
    for driver in sorted(drivers[::-1], key=lambda d: not isinstance(d, IrqbalanceDriver)):
        driver.release(_own(driver, kept))


def _own(driver: Driver[Any], settings: Iterable[Setting]) -> list[Setting]:
    return [setting for setting in settings if isinstance(setting, driver.handles)]
