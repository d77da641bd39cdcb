"""Builds the ACPI table that gives a guest's CPUs frequencies and idle states."""

import subprocess

from . import cache

MEGAHERTZ = 3000, 2200, 1500
WAKE_MICROSECONDS = 1, 400
_PORT = "ResourceTemplate () { Register (SystemIO, 8, 0, 0x80) }"
_HALT = "ResourceTemplate () { Register (FFixedHW, 0, 0, 0) }"


def _package(*items):
    return f"Package () {{ {', '.join(map(str, items))} }}"


def power_table(cpus):
    objects = {
        "_PCT": _package(_PORT, _PORT),
        "_PSS": _package(*(_package(mhz, 1000, 10, 10, n, n) for n, mhz in enumerate(MEGAHERTZ))),
        "_PPC": 0,
        "_CST": _package(2, *(_package(_HALT, 1, wake, 0) for wake in WAKE_MICROSECONDS)),
    }
    names = " ".join(f"Name ({name}, {value})" for name, value in objects.items())
    paths = (rf"\_SB.CPUS.C{cpu:03X}" for cpu in range(cpus))
    scopes = "\n".join(f"External ({p}, ProcessorObj) Scope ({p}) {{ {names} }}" for p in paths)
    source = f'DefinitionBlock ("", "SSDT", 2, "EPYC", "POWER", 1) {{\n{scopes}\n}}\n'

    def build(folder):
        (folder / "power.asl").write_text(source)
        subprocess.run(["iasl", folder / "power.asl"], check=True, stdout=subprocess.DEVNULL)

    return cache.cached(cache.CACHE, "power-table", cache.digest(source), build) / "power.aml"
