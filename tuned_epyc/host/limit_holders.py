"""Keeps the limits of a running service whose Slice= is no longer the slice that it runs in.

systemd turns a slice's controllers on only for the units that name it. Without them, the kernel
drops the service's MemoryMax=, CPUQuota= and the like. So an empty slice beside it asks for them.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Collection, Iterator, Mapping

from tuned_epyc.host.system import Host, Variant
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.tree import CPU_FOLDER

_MARK = "epyclimits"
_ASKING_FOR = {
    "cpu": ("CPUWeight", Variant("t", 100)),
    "io": ("IOAccounting", Variant("b", True)),
    "memory": ("MemoryAccounting", Variant("b", True)),
    "pids": ("TasksAccounting", Variant("b", True)),
}


def start(host: Host, systemd: Systemd, folders: Mapping[str, str]) -> None:
    """folders has the cgroup of each such service. A stop of the service ends its holder too."""
    running = present(systemd) if folders else set()
    for unit, folder in folders.items():
        if (name := name_for(unit, folder)) and name not in running:
            properties = [
                ("Description", Variant("s", f"Keeps the limits of {unit}")),
                ("PartOf", Variant("as", [unit])),
                *_requests(host, folder),
            ]
            systemd.call("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", properties, [])


def stop(systemd: Systemd, units: Collection[str]) -> None:
    if suffixes := tuple(map(_suffix, units)):
        systemd.stop_alone(*sorted(name for name in present(systemd) if name.endswith(suffixes)))


def present(systemd: Systemd) -> set[str]:
    return systemd.loaded(f"*-{_MARK}*.slice")


def name_for(unit: str, folder: str) -> str | None:
    """A service that lies in no slice needs no holder."""
    parent, _, kind = os.path.basename(os.path.dirname(folder)).rpartition(".")
    return f"{parent}-{_suffix(unit)}" if kind == "slice" else None


def _suffix(unit: str) -> str:
    """A unit's own name may have dashes, which would nest the slice."""
    return f"{_MARK}{zlib.crc32(unit.encode()):08x}.slice"


def _requests(host: Host, folder: str) -> Iterator[tuple[str, Variant]]:
    controllers = host.get(f"{folder}/cgroup.controllers").split()
    yield from (request for name, request in _ASKING_FOR.items() if name in controllers)
    if host.get(f"{folder}/cpuset.cpus") or host.get(f"{folder}/cpuset.mems"):
        cpus = host.cpus(f"{folder}/cpuset.cpus.effective") or host.cpus(f"{CPU_FOLDER}/online")
        yield "AllowedCPUs", Variant("ay", cpuset.to_bytes(cpus))
