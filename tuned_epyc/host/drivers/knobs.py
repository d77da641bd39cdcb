"""Writes the settings that are a number or a word in one kernel file."""

from __future__ import annotations

from typing import Any, ClassVar

from tuned_epyc.errors import HostError
from tuned_epyc.host.drivers.base import Finding, ValueDriver
from tuned_epyc.policy.settings import Knob, own_part


class KnobDriver(ValueDriver[Knob]):
    name = "knobs"
    handles: ClassVar[tuple[type[Knob], ...]] = (Knob,)

    def snapshot(self, setting: Knob) -> dict[str, Any] | None:
        path = self._path(setting)
        if path:
            value = own_part(self._read(path), setting.foreign_bits)
            stored = int(value) if value.isdecimal() else value
            return {"path": path, "value": stored, "foreign_bits": setting.foreign_bits}
        if setting.optional:
            return None
        raise HostError(_lacking(setting))

    def write(self, setting: Knob) -> None:
        if path := self._path(setting):
            self._set(path, setting.value, setting.foreign_bits)

    def restore(self, key: str, original: dict[str, Any] | None) -> None:
        if original:
            self._set(**original)

    def check(self, setting: Knob) -> Finding:
        if not (path := self._path(setting)):
            return Finding.of(setting, setting.optional, "absent", _lacking(setting))
        actual = self._read(path)
        return Finding.of(setting, setting.is_met_by(actual), actual)

    def _path(self, setting: Knob) -> str | None:
        for path in setting.paths:
            try:
                self.host.read(path)  # Unlike exists, it tells absent from forbidden.
            except FileNotFoundError:
                continue
            return path
        return None

    def _read(self, path: str) -> str:
        """A file of choices has the present one in brackets."""
        return self.host.read(path).rpartition("[")[2].partition("]")[0]

    def _set(self, path: str, value: str | int, foreign_bits: int) -> None:
        actual = self._read(path)
        wanted = str(int(actual) & foreign_bits | int(value) if foreign_bits else value)
        if wanted != actual:
            self.host.write(path, wanted)


def _lacking(knob: Knob) -> str:
    return f"this kernel has no {' or '.join(knob.paths)}; leave the option empty"
