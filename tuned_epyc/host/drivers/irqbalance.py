"""Suspends irqbalance with a run-time mask, and brings it back as it was."""

from __future__ import annotations

from collections.abc import Sequence

from tuned_epyc.host import tasks
from tuned_epyc.host.drivers.base import Context, Driver, Finding
from tuned_epyc.host.systemd import RUNTIME_UNITS
from tuned_epyc.policy.settings import SuspendedIrqbalance

UNIT = "irqbalance.service"
_MASK = f"{RUNTIME_UNITS}/{UNIT}"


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
        # During a boot its start may still be waiting.
        running = self._is_active() or bool(self._systemd.job(UNIT))
        had_file = self.host.exists(_MASK)
        self.journal.remember(self.name, {setting.key: {"running": running, "had_file": had_file}})
        if not had_file:
            self.host.symlink(_MASK, "/dev/null")
        if self._can_start():
            self._systemd.needs_reload = True
            # An administrator's own copy of the unit outranks the mask, but not a drop-in.
            if self._systemd.get(UNIT, "FragmentPath").startswith(("/etc/", "/run/")):
                self._systemd.set_drop_in(UNIT, "[Unit]\nConditionPathExists=!/")
        if running:
            self._systemd.ask_to_stop(UNIT)  # The IRQs' driver waits for it.

    def release(self, kept: Sequence[SuspendedIrqbalance]) -> None:
        """Only unmasks, to share the slices' reload. It starts once the IRQs are back."""
        for key, original in self.stale(kept).items():
            with self.attempt("rollback", "unmask irqbalance"):
                if not original["had_file"] and self.host.link(_MASK) == "/dev/null":
                    self.host.remove(_MASK)
                self._systemd.remove_drop_in(UNIT)
                self._resuming[key] = original

    def finish(self) -> None:
        for key, original in self._resuming.items():
            with self.attempt("rollback", "resume irqbalance"):
                self._systemd.reload_if_needed()
                if original["running"] and self._can_start():
                    self._systemd.ask_to_start(UNIT)
                    self._systemd.wait()
                self.journal.forget(self.name, [key])

    def check(self, setting: SuspendedIrqbalance) -> Finding:
        if not self._systemd.is_running:
            running = tasks.processes_named(self.host, "irqbalance")
            cause = "without systemd it must be stopped by hand"
            return Finding.of(setting, not running, "running" if running else "stopped", cause)
        if self._is_active():
            return Finding.of(setting, False, "running")
        if not self.host.exists(_MASK):
            return Finding.of(setting, False, "stopped, not masked")
        if self._can_start():
            cause = "systemd has not read its mask; run systemctl daemon-reload"
            return Finding.of(setting, False, "stopped", cause)
        return Finding.of(setting, True, "suspended")

    def _is_active(self) -> bool:
        return self._systemd.get(UNIT, "ActiveState") not in ("inactive", "failed")

    def _can_start(self) -> bool:
        is_loaded = self._systemd.get(UNIT, "LoadState") == "loaded"
        return is_loaded and not self._systemd.has_loaded_drop_in(UNIT)
