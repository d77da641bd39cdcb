"""Writes the settings of quiet pools."""

from __future__ import annotations

from tuned_epyc.errors import HostError
from tuned_epyc.host import kernel
from tuned_epyc.host.drivers.base import Finding, ValueDriver
from tuned_epyc.host.drivers.knobs import KnobDriver
from tuned_epyc.host.drivers.per_cpu import CpuFile, PerCpuDriver
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.quiet import SCHEDULER_DEBUG
from tuned_epyc.policy.settings import DeadlineServer, QuietKnob, Unwatched

_WATCHED = "/proc/sys/kernel/watchdog_cpumask"  # A kernel without the watchdog lacks it.


class QuietKnobDriver(KnobDriver):
    name = "quiet_knobs"
    handles = (QuietKnob,)


class DeadlineServerDriver(PerCpuDriver[DeadlineServer]):
    name = "deadline_servers"
    handles = (DeadlineServer,)

    def files(self, setting: DeadlineServer, cpu: int) -> list[CpuFile]:
        return [CpuFile(f"{SCHEDULER_DEBUG}/{setting.name}/cpu{cpu}/runtime", setting.wanted)]

    def write(self, cpu: int, path: str, value: str) -> None:
        """Linux 6.12 logs a warning if the server that it stops is idle."""
        if value != "0" or kernel.has_sound_servers(self.host):
            self.host.write(path, value)
            return
        with self.host.busy_process() as process:
            try:
                self.host.set_affinity(process, [cpu])
            except OSError:  # The CPU is in a partition already.
                if self.host.get("/proc/sys/kernel/panic_on_warn") == "1":
                    raise HostError("this kernel could panic; reboot to apply it") from None
            self.host.write(path, value)


class WatchdogDriver(ValueDriver[Unwatched]):
    name = "watchdog"
    handles = (Unwatched,)

    def snapshot(self, setting: Unwatched) -> str:
        return self.host.get(_WATCHED)

    def write(self, setting: Unwatched) -> None:
        self._set(pack(cpuset.parse(self.originals[setting.key]) - setting.cpus))

    def restore(self, key: str, original: str) -> None:
        self._set(original)

    def check(self, setting: Unwatched) -> Finding:
        watched = self.host.cpus(_WATCHED) & setting.cpus
        actual = f"on for CPUs {pack(watched)}" if watched else setting.wanted
        return Finding.of(setting, not watched, actual)

    def _set(self, cpus: str) -> None:
        if self.host.get(_WATCHED) != cpus:
            self.host.write(_WATCHED, cpus)
