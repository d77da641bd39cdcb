"""Asks systemd about its units, and starts and stops them."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import SECONDS, SYSTEMD, Host
from tuned_epyc.machine.cpuset import CpuSet, from_bytes

RUNTIME_UNITS = "/run/systemd/system"
TUNED_UNIT = "tuned.service"
# systemd leaves the bus while it executes itself anew, as during an upgrade.
ABSENCE_SECONDS = 20
# By default, systemd gives a service 90 seconds to stop and 90 to start.
RESTART_SECONDS = 200
_MANAGER = "/org/freedesktop/systemd1"
_POLL_SECONDS = 0.005


def kind_of(unit: str) -> str:
    """Names a unit's section in its file, which is also its interface on the bus."""
    return unit.rpartition(".")[2].title()


class Activity(NamedTuple):
    state: str
    job: str  # The type of the job that waits or runs, if there is one.


class Systemd:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._asked: dict[str, str] = {}  # The method of each unit's unfinished job.
        self._waited = 0.0

    @property
    def is_running(self) -> bool:
        return self._host.exists(RUNTIME_UNITS)

    def is_shutting_down(self) -> bool:
        return bool(self._get(_MANAGER, "Manager", "SystemState") == "stopping")

    def get(self, unit: str, name: str, interface: str = "Unit") -> Any:
        """Reads a property. systemd loads the unit for that, if it has not yet."""
        label = re.sub("[^A-Za-z]", lambda match: f"_{ord(match[0]):02x}", unit)
        return self._get(f"{_MANAGER}/unit/{label}", interface, name)

    def affinity_of(self, service: str) -> CpuSet:
        return from_bytes(bytes(self.get(service, "CPUAffinity", "Service")))

    def loaded(self, *patterns: str) -> set[str]:
        """These units are in systemd's memory, so it will not read their files again."""
        return self._units([], patterns) if patterns else set()

    def starting(self) -> set[str]:
        """Gives the services whose ExecStartPre= runs, which have no main process yet."""
        return self._units(["condition", "start-pre"], ["*.service"])

    def activity(self, unit: str) -> Activity:
        """Reads state and job in one call, since another job can replace it at any moment."""
        [(_, _, _, state, _, _, _, _, job, _)] = self.call("ListUnitsByNames", "as", [unit])
        return Activity(str(state), str(job))

    def ask_to_start(self, *units: str) -> None:
        self._ask("StartUnit", units)

    def ask_to_stop(self, unit: str) -> None:
        self._ask("StopUnit", [unit])

    def stop_alone(self, *units: str) -> None:
        """A plain stop would end the services that use a slice, even idle ones."""
        self._ask("StopUnit", units, "ignore-dependencies")
        self.wait()

    def restart_if_running(self, unit: str) -> None:
        if self.activity(unit).state != "failed":  # An earlier failure is not this restart's.
            self._ask("TryRestartUnit", [unit])
            self.wait(RESTART_SECONDS)

    def reload(self) -> None:
        """No profile may need this: a reload can cut running containers off their GPUs."""
        self.call("Reload", "")

    def wait(self, seconds: float = SECONDS) -> None:
        """Waits for all that was asked. Until then, systemd works beside the caller."""
        asked, self._asked = self._asked, {}
        deadline = time.monotonic() + seconds
        for unit, method in asked.items():
            while (activity := self.activity(unit)).job:
                if time.monotonic() > deadline:
                    raise HostError(f"systemd is still busy with {unit}; see systemctl list-jobs")
                time.sleep(_POLL_SECONDS)
            if method != "StopUnit" and activity.state == "failed":
                raise HostError(f"{unit} failed to start; see systemctl status {unit}")

    def call(self, method: str, signature: str, *arguments: object) -> Any:
        words = _MANAGER, f"{SYSTEMD}.Manager", method, signature
        return self._patiently(lambda: self._host.call_systemd(*words, *arguments))

    def _units(self, states: Sequence[str], patterns: Sequence[str]) -> set[str]:
        units = self.call("ListUnitsByPatterns", "asas", [*states], [*patterns])
        return {str(name) for name, _, load_state, *_ in units if load_state == "loaded"}

    def _ask(self, method: str, units: Sequence[str], mode: str = "replace") -> None:
        for unit in units:
            self.call(method, "ss", unit, mode)
            self._asked[unit] = method

    def _get(self, path: str, interface: str, name: str) -> Any:
        words = path, f"{SYSTEMD}.{interface}", name
        return self._patiently(lambda: self._host.get_from_systemd(*words))

    def _patiently(self, request: Callable[[], Any]) -> Any:
        """A request counts as refused once it has failed twice with systemd there."""
        was_there = False
        while True:
            started = time.monotonic()
            try:
                return request()
            except HostError:
                is_there = self._answers()
                if (was_there and is_there) or self._waited > ABSENCE_SECONDS:
                    raise
                was_there = is_there
                time.sleep(0 if is_there else 0.1)
                self._waited += time.monotonic() - started

    def _answers(self) -> bool:
        try:
            self._host.get_from_systemd(_MANAGER, f"{SYSTEMD}.Manager", "Version")
        except HostError:
            return False
        return True
