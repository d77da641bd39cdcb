"""Walks a plan through the drivers. Apply, verify, status and rollback all come through here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host import applied, cgroups
from tuned_epyc.host.drivers.base import Context, Driver, Finding, State
from tuned_epyc.host.drivers.files import NOHZ_FULL, BootDriver, KnobDriver, MaskDriver
from tuned_epyc.host.drivers.hugepages import HugepageDriver, by_pool
from tuned_epyc.host.drivers.irqbalance import IrqbalanceDriver
from tuned_epyc.host.drivers.irqs import IrqDriver
from tuned_epyc.host.drivers.kthreads import KernelThreadDriver
from tuned_epyc.host.drivers.slices import SliceDriver
from tuned_epyc.host.journal import Journal, JournalError, locked
from tuned_epyc.host.system import Host
from tuned_epyc.machine import memory
from tuned_epyc.machine.tree import NODE_FOLDER
from tuned_epyc.policy.plan import Facts, Plan, Remark
from tuned_epyc.policy.settings import KernelThreads, Setting

# irqbalance stops before IRQs move. Kernel threads move meanwhile: before a partition can reset
# them, and back after it is gone.
DRIVERS: Sequence[type[Driver[Any]]] = (
    KnobDriver,
    HugepageDriver,
    IrqbalanceDriver,
    KernelThreadDriver,
    IrqDriver,
    MaskDriver,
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
        has_nohz_full=host.exists(NOHZ_FULL),
        available=memory.available(host),
        original_pages=originals,
        surplus_pages={
            (node, size): memory.pool_count(host, node, size, "surplus")
            for node in host.numbered(NODE_FOLDER, "node")
            for size in memory.page_sizes(host, node)
        },
        previous=previous,
    )


class Outcome(NamedTuple):
    plan: Plan  # As it was applied.
    notes: list[Remark]
    needs_reload: bool = False
    reserving: Collection[str] = ()  # The keys of hugepage pools that need more time.


def apply(host: Host, plan: Plan, touch: Callable[[Setting], bool] | None = None) -> Outcome:
    """Restores what the plan no longer wants, then writes its settings.

    With touch it is an update of the applied plan: only the settings that touch picks are written.

    The kernel has it all on return. The caller then has systemd reload, which takes longer than
    all the rest and only makes the changes last.
    """
    try:
        with locked(host):
            if touch and not is_applied(host):
                return Outcome(plan, [])
            outcome = _converge(host, plan, touch)
            applied.save(host, outcome.plan)
            return outcome
    except JournalError as error:
        if touch:
            raise  # The applied plan stays, and the caller tries again.
        plan = _with_problem(plan, str(error))
        try:
            applied.save(host, plan)
        except JournalError:
            host.remove(applied.PLAN)  # The plan of another apply would mislead.
        return Outcome(plan, [])


def _converge(host: Host, plan: Plan, touch: Callable[[Setting], bool] | None) -> Outcome:
    context = Context(host, is_update=bool(touch))
    drivers = [kind(context) for kind in DRIVERS]
    amended: dict[str, Setting] = {}
    _release(drivers, plan.settings)
    try:
        for driver in drivers:
            own = _own(driver, plan.settings)
            touched = list(filter(touch, own))
            settings = own if touched and driver.needs_all_settings else touched
            amended.update({setting.key: setting for setting in driver.apply(settings)})
    finally:
        for driver in drivers:
            driver.finish()
    plan = replace(plan, settings=tuple(amended.get(s.key, s) for s in plan.settings))
    return Outcome(plan, context.notes, context.systemd.needs_reload, context.reserving)


def _with_problem(plan: Plan, message: str) -> Plan:
    return replace(
        plan, problems=tuple(dict.fromkeys([*plan.problems, Remark("journal", message)]))
    )


def is_applied(host: Host) -> bool:
    """After tuned-epyc restore, a running daemon has nothing to keep up."""
    return host.exists(applied.PLAN)


def move_kernel_threads(host: Host, setting: KernelThreads, ids: Iterable[int]) -> list[Remark]:
    with locked(host):
        context = Context(host)
        if is_applied(host):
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
    first: list[Driver[Any]] = [
        driver for driver in drivers if isinstance(driver, IrqbalanceDriver)
    ]
    for driver in [*first, *(driver for driver in reversed(drivers) if driver not in first)]:
        driver.release(_own(driver, kept))


def _own(driver: Driver[Any], settings: Iterable[Setting]) -> list[Setting]:
    return [setting for setting in settings if isinstance(setting, driver.handles)]
