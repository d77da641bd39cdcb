"""What changes in the applied plan when devices or CPUs come and go."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tuned_epyc.machine.cpuset import NO_CPUS, pack
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.plan import LEFTOVER_POOL, Plan
from tuned_epyc.policy.selectors import SELECTS_NOTHING
from tuned_epyc.policy.settings import Confinement, KernelThreads, Route, Setting, Slice


def ends_a_wait(fresh: Plan, applied: Plan) -> bool:
    """Pools and pages change under running work only for a device that the profile awaited."""
    keeps_pools = applied.layout.pools.keys() - {LEFTOVER_POOL} <= fresh.layout.pools.keys()
    return keeps_pools and bool(awaited(applied) - awaited(fresh))


def awaited(plan: Plan) -> set[tuple[str, str]]:
    """The section and term of each selector that found nothing."""
    parts = ((section, *message.partition(SELECTS_NOTHING)) for section, message in plan.problems)
    return {(section, term) for section, term, found, _ in parts if found}


def renewed_devices(before: Machine, now: Machine) -> set[str]:
    """Those whose driver may have set its interrupts up anew."""
    epochs = {device.address: device.epoch for device in before.devices}
    return {device.address for device in now.devices if epochs.get(device.address) != device.epoch}


def upset_by(
    applied: Plan, renewed: Collection[str], *, cpus_changed: bool
) -> Callable[[Setting], bool]:
    """Picks the settings to write again. An administrator's own change to any other stays."""
    before = {setting.key: setting for setting in applied.settings}

    def is_upset(setting: Setting) -> bool:
        old = before.get(setting.key)
        # The kernel and some drivers reset affinities when a CPU comes or goes.
        if cpus_changed and isinstance(setting, (Route, KernelThreads, Slice, Confinement)):
            return True
        if isinstance(setting, Route) and isinstance(old, Route):
            has_moved = (old.irq, old.cpus) != (setting.irq, setting.cpus)
            return has_moved or setting.device in renewed
        return setting != old

    return is_upset


def shifts(applied: Plan, fresh: Plan) -> list[str]:
    """The roles that lose CPUs. The pool of what is left over is meant to."""
    roles = applied.layout.roles if applied.layout.pools else {}
    return [
        f"{role} moves from CPUs {pack(cpus)} to {pack(now) or 'none'}; pin its threads anew"
        for role, cpus in roles.items()
        if role != f"pool:{LEFTOVER_POOL}"
        and not cpus <= (now := fresh.layout.roles.get(role, NO_CPUS))
    ]
