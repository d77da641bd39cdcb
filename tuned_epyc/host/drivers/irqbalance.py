"""Suspends irqbalance with a run-time mask, and brings it back as it was."""

from __future__ import annotations

from collections.abc import Sequence

from tuned_epyc.host import tasks
from tuned_epyc.host.drivers.base import Context, Driver, Finding
from tuned_epyc.host.systemd import RUNTIME_UNITS
from tuned_epyc.policy.settings import SuspendedIrqbalance

UNIT = "irqbalance.service"
_MASK = f"{RUNTIME_UNITS}/{UNIT}"
_STOPPED = ("inactive", "failed")


class IrqbalanceDriver(Driver[SuspendedIrqbalance]):
    name = "irqbalance"
    handles = (SuspendedIrqbalance,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._systemd = context.systemd
        self._resuming: dict[str, dict[str, bool]] = {}

    def apply(self, settings: Sequence[SuspendedIrqbalance]) -> list[SuspendedIrqbalance]:
        for setting in settings:
            with self.attempt(setting.section, "suspend irqbalance"):
                if self._systemd.is_running:
                    self._suspend(setting)
                elif not (finding := self.check(setting)).passes:
                    self.note(setting.section, f"irqbalance is running; {finding.cause}")
        return []

    def _suspend(self, setting: SuspendedIrqbalance) -> None:
        unit = self._systemd.show(UNIT, "LoadState", "ActiveState", "Job")
        # During a boot its start may still be waiting.
        running = unit["ActiveState"] not in _STOPPED or bool(unit.get("Job"))
        had_file = self.host.exists(_MASK)
        self.journal.remember(self.name, {setting.key: {"running": running, "had_file": had_file}})
        if not had_file:
            self.host.symlink(_MASK, "/dev/null")
        self._systemd.needs_reload |= unit["LoadState"] == "loaded"
        if running:
            self.host.systemctl("stop", UNIT)

    def release(self, kept: Sequence[SuspendedIrqbalance]) -> None:
        """Only unmasks, to share the slices' reload. It starts once the IRQs are back."""
        for key, original in self.stale(kept).items():
            with self.attempt("rollback", "unmask irqbalance"):
                if not original["had_file"] and self.host.link(_MASK) == "/dev/null":
                    self.host.remove(_MASK)
                self._systemd.needs_reload = True
                self._resuming[key] = original

    def finish(self) -> None:
        for key, original in self._resuming.items():
            with self.attempt("rollback", "resume irqbalance"):
                self._systemd.reload_if_needed()
                if (
                    original["running"]
                    and self._systemd.show(UNIT, "LoadState")["LoadState"] == "loaded"
                ):
                    self.host.systemctl("start", UNIT)
                self.journal.forget(self.name, [key])

    def check(self, setting: SuspendedIrqbalance) -> Finding:
        if not self._systemd.is_running:
            running = tasks.processes_named(self.host, "irqbalance")
            cause = "without systemd it must be stopped by hand"
            return Finding.of(setting, not running, "running" if running else "stopped", cause)
        if self._systemd.show(UNIT, "ActiveState")["ActiveState"] not in _STOPPED:
            return Finding.of(setting, False, "running")
        is_masked = self.host.exists(_MASK)
        return Finding.of(setting, is_masked, "suspended" if is_masked else "stopped, not masked")
