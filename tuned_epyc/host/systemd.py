"""Run-time changes to systemd's units.

They are files of our own under /run. set-property would overwrite an administrator's drop-in,
and revert would delete it.
"""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import SECONDS, SYSTEMD, Host
from tuned_epyc.machine import cpuset

RUNTIME_UNITS = "/run/systemd/system"
_DROP_IN = "zz-tuned-epyc.conf"  # The last drop-in wins.
_MANAGER = "/org/freedesktop/systemd1"
_POLL_SECONDS = 0.005


def kind_of(unit: str) -> str:
    """The name of its section in a unit file, and of its interface on the bus."""
    return unit.rpartition(".")[2].title()


class Systemd:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.needs_reload = False
        self._asked: dict[str, str] = {}  # The method of each unit's unfinished job.

    @property
    def is_running(self) -> bool:
        return self._host.exists(RUNTIME_UNITS)

    def get(self, unit: str, name: str, interface: str = "Unit") -> Any:
        label = re.sub("[^A-Za-z]", lambda match: f"_{ord(match[0]):02x}", unit)
        path = f"{_MANAGER}/unit/{label}"
        return self._host.get_from_systemd(path, f"{SYSTEMD}.{interface}", name)

    def allowed(self, unit: str, kind: str) -> str:
        """The "cpus" or "mems" that its configuration allows. "" is no limit."""
        name = "AllowedCPUs" if kind == "cpus" else "AllowedMemoryNodes"
        return cpuset.pack(cpuset.from_bytes(bytes(self.get(unit, name, kind_of(unit)))))

    def job(self, unit: str) -> str:
        """The path of the job that is waiting or running for it, if any."""
        number, path = self.get(unit, "Job")
        return str(path) if number else ""

    def is_restarting(self, unit: str) -> bool:
        if not self.is_running or not (job := self.job(unit)):
            return False
        return bool(self._host.get_from_systemd(job, f"{SYSTEMD}.Job", "JobType") == "restart")

    def ask_to_start(self, *units: str) -> None:
        self._ask("StartUnit", units)

    def ask_to_stop(self, unit: str) -> None:
        self._ask("StopUnit", [unit])

    def stop_alone(self, *units: str) -> None:
        """A plain stop would end the services that use a slice, even idle ones."""
        self._ask("StopUnit", units, "ignore-dependencies")
        self.wait()

    def restart_if_running(self, unit: str) -> None:
        self._ask("TryRestartUnit", [unit])
        self.wait()

    def wait(self) -> None:
        """For all that was asked. Until then, systemd works beside the caller."""
        asked, self._asked = self._asked, {}
        deadline = time.monotonic() + SECONDS
        for unit, method in asked.items():
            while self.job(unit):
                if time.monotonic() > deadline:
                    raise HostError(f"systemd is still busy with {unit}; see systemctl list-jobs")
                time.sleep(_POLL_SECONDS)
            if method == "StartUnit" and self.get(unit, "ActiveState") == "failed":
                raise HostError(f"{unit} failed to start; see systemctl status {unit}")

    def _ask(self, method: str, units: Sequence[str], mode: str = "replace") -> None:
        for unit in units:
            self._call(method, unit, mode)
            self._asked[unit] = method

    def _call(self, method: str, *texts: str) -> None:
        self._host.call_systemd(_MANAGER, f"{SYSTEMD}.Manager", method, *texts)

    def has_drop_in(self, unit: str, text: str) -> bool:
        return self._host.get(_drop_in(unit)) == text

    def has_loaded_drop_in(self, unit: str) -> bool:
        return _drop_in(unit) in self.get(unit, "DropInPaths")

    def set_drop_in(self, unit: str, text: str) -> None:
        self.needs_reload = True
        self._host.save(_drop_in(unit), text + "\n")

    def remove_drop_in(self, unit: str) -> None:
        self.needs_reload = True
        for path in (_drop_in(unit), f"{_drop_in(unit)}.new"):
            self._host.remove(path)
        self._host.remove_if_empty(f"{RUNTIME_UNITS}/{unit}.d")

    def reload(self) -> None:
        self._call("Reload")
        self.needs_reload = False

    def reload_if_needed(self) -> None:
        """A reload is slow, so the drivers share one."""
        if self.needs_reload:
            self.reload()


def _drop_in(unit: str) -> str:
    return f"{RUNTIME_UNITS}/{unit}.d/{_DROP_IN}"
