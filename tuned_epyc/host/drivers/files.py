"""Settings that are one kernel file each."""

from __future__ import annotations

from typing import Any

from tuned_epyc.errors import HostError
from tuned_epyc.host.drivers.base import Driver, Finding, State, ValueDriver
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.policy.settings import BootArguments, CpuMask, Knob, own_part

NOHZ_FULL = f"{CPU_FOLDER}/nohz_full"  # Absent from a kernel that is built without it.


class KnobDriver(ValueDriver[Knob]):
    name = "knobs"
    handles = (Knob,)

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


class MaskDriver(ValueDriver[CpuMask]):
    name = "masks"
    handles = (CpuMask,)

    def snapshot(self, setting: CpuMask) -> str:
        return self.host.read(setting.path)

    def write(self, setting: CpuMask) -> None:
        if not self.check(setting).passes:
            self.host.write(setting.path, cpuset.mask(setting.cpus))

    def restore(self, key: str, original: str) -> None:
        if self.host.read(key) != original:
            self.host.write(key, original)

    def check(self, setting: CpuMask) -> Finding:
        actual = cpuset.parse_mask(self.host.read(setting.path))
        holds = actual & self.context.online == setting.cpus & self.context.online
        return Finding.of(setting, holds, cpuset.pack(actual))


class BootDriver(Driver[BootArguments]):
    name = "boot"
    handles = (BootArguments,)

    def apply(self, settings: object) -> list[BootArguments]:
        return []

    def check(self, setting: BootArguments) -> Finding:
        booted = self.host.read("/proc/cmdline").split()
        present = " ".join(word for word in setting.words if word in booted)
        if present != setting.wanted:
            return Finding(setting, State.REBOOT, present or "none", "they wait for a reboot")
        # The kernel drops them if an earlier argument names other CPUs, and keeps CPU 0 ticking.
        asked = dict(word.partition("=")[::2] for word in setting.words).get("nohz_full", "")
        if self.host.exists(NOHZ_FULL):
            tickless = self.host.get(NOHZ_FULL).replace("(null)", "")
            if cpuset.parse(asked) - cpuset.parse(tickless) - {0}:
                cause = "remove any other nohz_full= and isolcpus= from the boot loader"
                return Finding.of(setting, False, f"nohz_full={tickless}", cause)
        return Finding(setting, State.OK, present)
