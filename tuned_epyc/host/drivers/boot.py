"""Checks that the kernel has booted with our arguments, and has taken them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tuned_epyc.host.drivers.base import Driver, Finding, State
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.policy.settings import BootArguments
from tuned_epyc.policy.values import format_size

NOHZ_FULL = f"{CPU_FOLDER}/nohz_full"  # Absent from a kernel that is built without it.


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
        taken = _boot_pages(booted)
        for size, amount in _boot_pages(setting.words).items():
            if taken.get(size) != amount:
                actual = f"hugepagesz={format_size(size)} hugepages={taken.get(size, 0)}"
                cause = (
                    "remove any other hugepagesz= and hugepages= of that size from the boot loader"
                )
                return Finding.of(setting, False, actual, cause)
        return Finding(setting, State.OK, present)


def _boot_pages(words: Iterable[str]) -> dict[int, str]:
    """Gives the amount of each size as the kernel reads it: a size that is named twice is void."""
    amounts: dict[int, str] = {}
    named, default, size, sizeless = set[int](), 0, -1, ""
    for name, _, value in (word.partition("=") for word in words):
        if name in ("hugepagesz", "default_hugepagesz"):
            size = _bytes(value)
            if name == "default_hugepagesz":
                default, size = size, 0 if size in named else size
            elif size in named and (size != default or size in amounts):
                size = 0
            named.add(size)
        elif name == "hugepages" and size < 0:
            sizeless = sizeless or value
        elif name == "hugepages" and size:
            amounts.setdefault(size, value)
    # An amount before any size is for the default size, and outranks that size's own.
    return {**amounts, default or 2 << 20: sizeless} if sizeless else amounts


def _bytes(text: str) -> int:
    match = re.match(r"([0-9]+)([kmg]?)", text.lower())
    return int(match[1]) << 10 * " kmg".index(match[2] or " ") if match else 0
