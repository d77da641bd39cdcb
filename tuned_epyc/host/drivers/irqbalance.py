"""Keeps irqbalance stopped, and brings it back as it was.

A mask would need a reload of systemd, which can cut containers off their GPUs. irqbalance moves
nothing in its first ten seconds, so the daemon's poll stops it in time when something starts it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tuned_epyc.host import tasks, unit_limits
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.host.systemd import RUNTIME_UNITS
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.settings import SuspendedIrqbalance

UNIT = "irqbalance.service"
_STOPPED = ("inactive", "failed")
_MASK = f"{RUNTIME_UNITS}/{UNIT}"


def has_started(tree: Tree) -> bool:
    """systemd keeps this link while a unit runs. Reading it wakes no other process."""
    return bool(tree.link(f"/run/systemd/units/invocation:{UNIT}"))


class IrqbalanceDriver(Driver[SuspendedIrqbalance]):
    name = "irqbalance"
    handles = (SuspendedIrqbalance,)

    def apply(self, settings: Sequence[SuspendedIrqbalance]) -> list[SuspendedIrqbalance]:
        for setting in settings:
            with self.attempt(setting.section, "suspend irqbalance"):
                if self.context.systemd.is_running:
                    self._suspend(setting)
                elif not (finding := self.check(setting)).passes:
                    self.note(setting.section, f"irqbalance is running; {finding.cause}")
        return []

    def _suspend(self, setting: SuspendedIrqbalance) -> None:
        state, job = self.context.systemd.activity(UNIT)
        running = state not in _STOPPED or bool(job)  # During a boot its start may still wait.
        before = self.originals.get(setting.key, {"running": False})
        self.journal.replace({setting.key: {**before, "running": running or before["running"]}})
        if running:
            self.context.systemd.ask_to_stop(UNIT)  # The IRQs' driver waits for it.
            if self.context.is_update:
                advice = "set epyc_irq_cpus=none to leave the IRQs to it"
                self.note(
                    setting.section, f"irqbalance was started, and is stopped again; {advice}"
                )

    def restore(self, key: str, original: dict[str, bool]) -> None:
        systemd = self.context.systemd
        if "had_file" in original:  # Journal format 1: it was masked as well.
            if not original["had_file"] and self.host.link(_MASK) == "/dev/null":
                self.host.remove(_MASK)
            unit_limits.remove_drop_in(self.host, UNIT)
            if systemd.get(UNIT, "LoadState") == "masked" or systemd.get(UNIT, "NeedDaemonReload"):
                systemd.reload()
        if original["running"] and systemd.get(UNIT, "LoadState") == "loaded":
            systemd.ask_to_start(UNIT)
            systemd.wait()

    def check(self, setting: SuspendedIrqbalance) -> Finding:
        if self.context.systemd.is_running:
            running, cause = self.context.systemd.activity(UNIT).state not in _STOPPED, ""
        else:
            running = bool(tasks.processes_named(self.host, "irqbalance"))
            cause = "without systemd it must be stopped by hand"
        return Finding.of(setting, not running, "running" if running else "suspended", cause)
