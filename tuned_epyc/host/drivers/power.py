"""Reads and writes each CPU's cpufreq policy and wake-up limit."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from tuned_epyc.host.drivers.per_cpu import CpuFile, PerCpuDriver
from tuned_epyc.host.system import Host
from tuned_epyc.machine.sysfs import online_cpus
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.policy import power
from tuned_epyc.policy.power import Hardware, Scaling
from tuned_epyc.policy.settings import Power

# In the order of writing, and of restoring: the governor decides which preferences are allowed.
_FILES = {
    "wake": "power/pm_qos_resume_latency_us",
    "governor": "cpufreq/scaling_governor",
    "epp": "cpufreq/energy_performance_preference",
    "boost": "cpufreq/boost",
    "max_freq": "cpufreq/scaling_max_freq",
    "min_freq": "cpufreq/scaling_min_freq",
}
_OPTIONS = {os.path.basename(file): option for option, file in _FILES.items()}
# The kernel changes each of these when the option that it names is set.
_DISTURBED_BY = {"epp": "governor", "min_freq": "max_freq"}
_UNLIMITED = str((1 << 31) - 1)


class PowerDriver(PerCpuDriver[Power]):
    name = "power"
    handles = (Power,)

    @classmethod
    def survey(cls, host: Host) -> Hardware:
        online, scaling = online_cpus(host), dict[int, Scaling]()
        for cpu in sorted(online):
            if cpu not in scaling and (found := _scaling(host, f"{CPU_FOLDER}/cpu{cpu}/cpufreq")):
                own = found._replace(cpus=found.cpus & online | {cpu})
                scaling.update(dict.fromkeys(own.cpus, own))
        idle = f"{CPU_FOLDER}/cpu{min(online)}/cpuidle"
        folders = [f"{idle}/state{number}" for number in host.numbered(idle, "state")]
        states = [(host.get(f"{f}/name"), int(host.get(f"{f}/latency") or 0)) for f in folders]
        return Hardware(scaling, states)

    def files(self, setting: Power, cpu: int) -> list[CpuFile]:
        return [
            CpuFile(f"{CPU_FOLDER}/cpu{cpu}/{file}", getattr(setting, option))
            for option, file in _FILES.items()
            if getattr(setting, option) or getattr(setting, _DISTURBED_BY.get(option, option))
        ]

    def write(self, cpu: int, path: str, value: str) -> None:
        """The performance governor chooses the preference itself, and refuses any other."""
        governor = f"{CPU_FOLDER}/cpu{cpu}/{_FILES['governor']}"
        if _option(path) != "epp" or self.host.get(governor) != "performance":
            self.host.write(path, value)

    def original_of(self, path: str) -> str:
        """The top moves with boost, so a CPU without a ceiling must not be given today's top."""
        value, folder = self.host.read(path), os.path.dirname(path)
        if _option(path) != "max_freq":
            return value.partition("(")[0]
        steps = self.host.get(f"{folder}/scaling_available_frequencies").split()
        top = max(map(int, steps or [self.host.read(f"{folder}/cpuinfo_max_freq")]))
        return _UNLIMITED if int(value) >= top else value

    def is_met(self, file: CpuFile, actual: str) -> bool:
        if not _option(file.path).endswith("_freq") or actual == file.value:
            return actual.partition("(")[0] == file.value  # As in dynamic(profile:balanced).
        top = self.host.read(f"{os.path.dirname(file.path)}/cpuinfo_max_freq")
        return actual == top and int(top) < int(file.value)  # Boost is off.

    def describe(self, file: CpuFile, actual: str) -> str:
        return power.describe(_option(file.path), actual)

    def stale(self, kept: Sequence[Power]) -> dict[str, Any]:
        order = [*_FILES]
        return dict(sorted(super().stale(kept).items(), key=lambda e: order.index(_option(e[0]))))


def _option(path: str) -> str:
    return _OPTIONS[os.path.basename(path)]


def _scaling(host: Host, folder: str) -> Scaling | None:
    def words(name: str) -> tuple[str, ...]:
        return tuple(host.get(f"{folder}/{name}").split())

    if not (governors := words("scaling_available_governors")):
        return None
    # cpuinfo_max_freq follows boost, and a share of the top must not.
    steps = tuple(sorted(map(int, words("scaling_available_frequencies"))))
    tops = steps[-1:] or words("amd_pstate_max_freq") or words("cpuinfo_max_freq")
    return Scaling(
        frozenset(map(int, words("related_cpus"))),
        tuple(dict.fromkeys([*governors, *(_loadable_governors(governors))])),
        _preferences(words("energy_performance_available_preferences")),
        int(host.get(f"{folder}/cpuinfo_min_freq") or 0),
        int(tops[0]) if tops else 0,
        steps,
        host.exists(f"{folder}/boost") and host.get(f"{CPU_FOLDER}/cpufreq/boost") != "0",
    )


def _preferences(listed: Sequence[str]) -> tuple[str, ...]:
    """Under the performance governor, the kernel lists only that. Two names never read back."""
    usual = ("performance", "balance_performance", "balance_power", "power") if listed else ()
    return tuple(
        dict.fromkeys(name for name in (*usual, *listed) if name not in ("default", "custom"))
    )


def _loadable_governors(listed: Sequence[str]) -> tuple[str, ...]:
    """The kernel loads these modules when they are asked for. Active mode has only its two."""
    is_active_mode = {*listed} == {"performance", "powersave"}
    return () if is_active_mode else ("powersave", "ondemand", "conservative", "userspace")
