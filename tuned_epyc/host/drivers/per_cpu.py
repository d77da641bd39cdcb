"""Writes the settings that are one value in a file of each CPU."""

from __future__ import annotations

import errno
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

from tuned_epyc.errors import HostError, some
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.settings import PerCpuKnob

K = TypeVar("K", bound=PerCpuKnob)


class PerCpuDriver(Driver[K]):
    """The journal has each file's CPU and value, so a CPU can pass from one setting to another."""

    def apply(self, settings: Sequence[K]) -> list[K]:
        originals = {}
        for setting in settings:
            with self.attempt(setting.section, f"read {setting.label}"):
                for cpu, path in self._files(setting).items():
                    if path not in self.originals:
                        originals[path] = [cpu, self.original_of(path)]
        self.journal.remember(originals)
        for setting in settings:
            with self.attempt(setting.section, f"set {setting.label} to {setting.wanted}"):
                self._write(setting)
        return []

    def _write(self, setting: K) -> None:
        """One CPU that refuses does not stop the others."""
        refusals = []
        for cpu, path in self._files(setting).items():
            try:
                if path in self.originals and not self.is_met(setting, self.host.read(path)):
                    self.write(cpu, path, setting.value)
            except OSError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def write(self, cpu: int, path: str, value: str) -> None:
        self.host.write(path, value)

    def original_of(self, path: str) -> str:
        return self.host.read(path)

    def is_met(self, setting: K, actual: str) -> bool:
        return actual == setting.value

    def stale(self, kept: Sequence[K]) -> dict[str, Any]:
        paths = {setting.pattern.format(cpu) for setting in kept for cpu in setting.cpus}
        return {path: entry for path, entry in self.originals.items() if path not in paths}

    def restore(self, key: str, original: list[Any]) -> None:
        cpu, value = original
        try:
            if self.original_of(key) != value:
                self.write(cpu, key, value)
        except OSError as error:
            self.context.wait_for_offline(frozenset([cpu]))
            if error.errno != errno.ENOENT:
                raise

    def value_of(self, key: str) -> str:
        return ""  # An offline CPU's file tells nothing.

    def check(self, setting: K) -> Finding:
        others = defaultdict(set)
        for cpu, path in self._files(setting).items():
            try:
                actual = self.host.read(path)
            except FileNotFoundError:
                raise HostError(f"this kernel has no {path}") from None
            if not self.is_met(setting, actual):
                others[actual].add(cpu)
        found = some(f"{value} on CPUs {pack(frozenset(cpus))}" for value, cpus in others.items())
        return Finding.of(setting, not others, found if others else setting.wanted)

    def _files(self, setting: K) -> dict[int, str]:
        return {
            cpu: setting.pattern.format(cpu) for cpu in sorted(setting.cpus & self.context.online)
        }
