"""Writes the settings that are values in files of each CPU."""

from __future__ import annotations

import errno
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tuned_epyc.errors import HostError, some
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.settings import CpuSetting

S = TypeVar("S", bound=CpuSetting)


class CpuFile(NamedTuple):
    path: str
    value: str  # Empty where another file's change may disturb it, and it is to keep its original.


class PerCpuDriver(Driver[S]):
    """The journal has each file's CPU and value, so a CPU can pass from one setting to another."""

    def files(self, setting: S, cpu: int) -> Sequence[CpuFile]:
        """They come in the order in which they must be written, and restored."""
        raise NotImplementedError

    def write(self, cpu: int, path: str, value: str) -> None:
        self.host.write(path, value)

    def original_of(self, path: str) -> str:
        return self.host.read(path)

    def is_met(self, file: CpuFile, actual: str) -> bool:
        return actual == file.value

    def describe(self, file: CpuFile, actual: str) -> str:
        return actual

    def apply(self, settings: Sequence[S]) -> list[S]:
        originals = {}
        for setting in settings:
            with self.attempt(setting.section, f"read {setting.label}"):
                for cpu, (path, value) in self._online_files(setting):
                    if path not in self.originals and (value or self.host.exists(path)):
                        originals[path] = [cpu, self.original_of(path)]
        self.journal.replace({**self.originals, **originals})
        for setting in settings:
            with self.attempt(setting.section, f"set {setting.label} to {setting.wanted}"):
                self._write_all(setting)
        return []

    def _write_all(self, setting: S) -> None:
        """One CPU that refuses does not stop the others."""
        refusals = []
        for cpu, file in self._online_files(setting):
            if file.path in self.originals:
                try:
                    if not file.value:
                        self._put_back(file.path)
                    elif not self.is_met(file, self.host.read(file.path)):
                        self.write(cpu, *file)
                except OSError as error:
                    refusals += [error] if file.value else []
        if refusals:
            raise refusals[0]

    def stale(self, kept: Sequence[S]) -> dict[str, Any]:
        paths = {file.path for own in kept for cpu in own.cpus for file in self.files(own, cpu)}
        return {path: entry for path, entry in self.originals.items() if path not in paths}

    def restore(self, key: str, original: list[Any]) -> None:
        try:
            self._put_back(key)
        except OSError as error:
            self.context.wait_for_offline(frozenset(original[:1]))
            if error.errno != errno.ENOENT:
                raise

    def _put_back(self, path: str) -> None:
        cpu, value = self.originals[path]
        if self.host.read(path) != value:
            self.write(cpu, path, value)

    def value_of(self, key: str) -> str:
        return ""  # An offline CPU's file tells nothing.

    def check(self, setting: S) -> Finding:
        others = defaultdict(set)
        for cpu, file in self._online_files(setting):
            try:
                if file.value and not self.is_met(file, actual := self.host.read(file.path)):
                    others[self.describe(file, actual)].add(cpu)
            except FileNotFoundError:
                raise HostError(f"this kernel has no {file.path}") from None
        found = some(
            value if cpus == setting.cpus else f"{value} on CPUs {pack(frozenset(cpus))}"
            for value, cpus in others.items()
        )
        return Finding.of(setting, not others, found if others else setting.wanted)

    def _online_files(self, setting: S) -> Iterator[tuple[int, CpuFile]]:
        for cpu in sorted(setting.cpus & self.context.online):
            yield from ((cpu, file) for file in self.files(setting, cpu))
