"""Run-time changes to systemd's units.

They are files of our own under /run. set-property would overwrite an administrator's drop-in,
and revert would delete it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tuned_epyc.host.system import Host

RUNTIME_UNITS = "/run/systemd/system"
_DROP_IN = "zz-tuned-epyc.conf"  # The last drop-in wins.


class Systemd:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.needs_reload = False

    @property
    def is_running(self) -> bool:
        return self._host.exists(RUNTIME_UNITS)

    def show(self, unit: str, *properties: str) -> dict[str, str]:
        return self._show([unit], properties)[0]

    def cpusets(self, units: Sequence[str]) -> dict[str, dict[str, str]]:
        """The CPUs and nodes that each unit's configuration allows. "" is no limit."""
        names = {"cpus": "AllowedCPUs", "mems": "AllowedMemoryNodes"}
        shown = self._show(units, ["Id", *names.values()]) if units else []
        return {
            unit: {kind: own.get(name, "").replace(" ", ",") for kind, name in names.items()}
            for unit, own in zip(units, shown)
        }

    def _show(self, units: Sequence[str], properties: Sequence[str]) -> list[dict[str, str]]:
        text = self._host.systemctl("show", f"--property={','.join(properties)}", "--", *units)
        blocks = (block.splitlines() for block in text.split("\n\n"))
        return [dict(line.partition("=")[::2] for line in block) for block in blocks]

    def is_restarting(self, unit: str) -> bool:
        if not self.is_running:
            return False
        return "restart" in self._host.systemctl("list-jobs", "--no-legend", "--", unit).split()

    def has_drop_in(self, unit: str, text: str) -> bool:
        return self._host.get(f"{RUNTIME_UNITS}/{unit}.d/{_DROP_IN}") == text

    def set_drop_in(self, unit: str, text: str) -> None:
        self.needs_reload = True
        self._host.save(f"{RUNTIME_UNITS}/{unit}.d/{_DROP_IN}", text + "\n")

    def remove_drop_in(self, unit: str) -> None:
        self.needs_reload = True
        for name in (_DROP_IN, f"{_DROP_IN}.new"):
            self._host.remove(f"{RUNTIME_UNITS}/{unit}.d/{name}")
        self._host.remove_if_empty(f"{RUNTIME_UNITS}/{unit}.d")

    def reload_if_needed(self) -> None:
        """A reload is slow, so the drivers share one."""
        if self.needs_reload:
            self._host.systemctl("daemon-reload")
            self.needs_reload = False
