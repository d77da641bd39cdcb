"""Sets the AllowedCPUs= and AllowedMemoryNodes= of units, with no reload of systemd.

A drop-in of our own under /run serves a unit that is loaded later, and outlasts a reload. A unit
that is loaded already is told over the bus. systemd notes that in the file of systemctl
set-property, which may be an administrator's, so that file is put back.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host.journal import JournalError, JournalPart
from tuned_epyc.host.system import Host, Variant
from tuned_epyc.host.systemd import RUNTIME_UNITS, Systemd, kind_of
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack
from tuned_epyc.policy.settings import Slice, is_own_slice

JOURNAL_PART = "set_property"
_DROP_IN = "zz-tuned-epyc.conf"  # The last drop-in wins.
_SET_PROPERTY = "/run/systemd/system.control"


class Limit(NamedTuple):
    """An empty set is no limit. With None for nodes, the unit keeps its own."""

    cpus: CpuSet
    nodes: CpuSet | None = NO_CPUS

    @classmethod
    def of(cls, setting: Slice) -> Limit:
        return cls(setting.cpus, setting.nodes or (NO_CPUS if is_own_slice(setting.name) else None))

    @property
    def properties(self) -> dict[str, CpuSet]:
        nodes = {} if self.nodes is None else {"AllowedMemoryNodes": self.nodes}
        return {"AllowedCPUs": self.cpus, **nodes}


def configured(systemd: Systemd, unit: str, name: str = "AllowedCPUs") -> CpuSet:
    return cpuset.from_bytes(bytes(systemd.get(unit, name, kind_of(unit))))


def has_drop_in(host: Host, unit: str, limit: Limit) -> bool:
    return host.get(_drop_in(unit)) == _text(unit, limit)


def cpus_in_drop_in(host: Host, unit: str) -> CpuSet:
    return cpuset.parse("".join(re.findall("AllowedCPUs=(.+)", host.get(_drop_in(unit)))))


def write_drop_in(host: Host, unit: str, limit: Limit) -> None:
    try:
        if not has_drop_in(host, unit, limit):
            host.save(_drop_in(unit), _text(unit, limit) + "\n")
    except OSError as error:
        raise HostError(
            f"cannot write {_drop_in(unit)}: {error.strerror}; make room there"
        ) from None


def remove_drop_in(host: Host, unit: str) -> None:
    for path in (_drop_in(unit), f"{_drop_in(unit)}.new"):
        host.remove(path)
    host.remove_if_empty(f"{RUNTIME_UNITS}/{unit}.d")


def tell(host: Host, systemd: Systemd, journal: JournalPart, limits: Mapping[str, Limit]) -> None:
    """The units must be loaded. Those that have their limit already are left alone."""
    changes = {
        unit: {n: v for n, v in limit.properties.items() if configured(systemd, unit, n) != v}
        for unit, limit in limits.items()
    }
    paths = (f"{_SET_PROPERTY}/{unit}.d/50-{n}.conf" for unit in changes for n in changes[unit])
    files = {**{path: host.get(path) for path in paths}, **journal.originals}
    with contextlib.suppress(JournalError):  # A full disk must not stop a rollback.
        journal.replace(files)
    try:
        for unit, properties in changes.items():
            if properties:
                values = [
                    (name, Variant("ay", cpuset.to_bytes(numbers)))
                    for name, numbers in properties.items()
                ]
                systemd.call("SetUnitProperties", "sba(sv)", unit, True, values)
    finally:
        for path, text in files.items():
            _put_back(host, path, text)
        journal.forget(files)


def _put_back(host: Host, path: str, text: str) -> None:
    if not text:
        host.remove(path)
        host.remove_if_empty(path.rpartition("/")[0])
    elif host.get(path) != text:
        host.save(path, text + "\n")


def _text(unit: str, limit: Limit) -> str:
    """An empty assignment clears what earlier files allowed."""
    lines = [f"[{kind_of(unit)}]"]
    for name, numbers in limit.properties.items():
        lines += [f"{name}=", f"{name}={pack(numbers)}"] if numbers else []
    return "\n".join(lines)


def _drop_in(unit: str) -> str:
    return f"{RUNTIME_UNITS}/{unit}.d/{_DROP_IN}"
