"""A fake systemd, which keeps the cgroups of a fake kernel."""

import contextlib
import os
import re
import shutil
from fnmatch import fnmatchcase

from tuned_epyc.errors import HostError
from tuned_epyc.machine.cpuset import from_bytes, pack, parse, to_bytes

CGROUPS = "/sys/fs/cgroup"
UNITS = "/run/systemd/system"
IRQBALANCE_RUNS = "/run/systemd/units/invocation:irqbalance.service"
LIMITS = {"AllowedCPUs": "cpus", "AllowedMemoryNodes": "mems"}


def folder_of(unit):
    return f"{CGROUPS}/{'epyc.slice/' * unit.startswith('epyc-')}{unit}"


class FakeSystemd:
    def __init__(self, host):
        self._host = host
        self.irqbalance = {"LoadState": "loaded", "ActiveState": "active"}
        self.jobs = {}  # The type of each job, by unit.
        self.state = "running"
        self.absences = 0  # It does not answer this many calls.
        self.started = []  # The services that it was asked for.
        self.delegates_cpusets = False  # As for Docker, the controller stays on.
        # The properties of each unit that is loaded.
        self.units = {"system.slice": {}, "user.slice": {}, "init.scope": {}}

    def get(self, path, name):
        self._be_there()
        unit = re.sub("_(..)", lambda match: chr(int(match[1], 16)), os.path.basename(path))
        own = self.units.get(unit, {})
        if name in (*LIMITS, "CPUAffinity"):
            return [*to_bytes(parse(own.get(name, "")))]
        usual = {
            "Slice": "system.slice",
            "Version": "257",
            "NeedDaemonReload": False,
            "RequiredBy": [],
            "Before": [],
        }
        return {**usual, "SystemState": self.state, **self.irqbalance, **own}[name]

    def call(self, method, *arguments):
        self._be_there()
        if method == "ListUnitsByPatterns":
            names = (u for u in self.units if any(fnmatchcase(u, p) for p in arguments[1]))
            states = arguments[0]
            return [
                (name, "", "loaded")
                for name in names
                if not states or self.units[name].get("SubState") in states
            ]
        if method == "ListUnitsByNames":
            [unit] = arguments[0]
            state = {**self.irqbalance, **self.units.get(unit, {})}["ActiveState"]
            return [(unit, "", "loaded", state, "", "", "", 0, self.jobs.get(unit, ""), "/")]
        self._host.record("systemd", method, *arguments[:1])
        if method == "Reload":
            for unit in (unit for unit in self.units if unit.endswith(".service")):
                text = self._host.get(f"{UNITS}/{unit}.d/zz-tuned-epyc-pool.conf")
                self.units[unit]["Slice"] = (
                    "".join(re.findall("Slice=(.+)", text)) or "system.slice"
                )
            is_masked = os.path.islink(self._host.path(f"{UNITS}/irqbalance.service"))
            self.irqbalance["LoadState"] = "masked" if is_masked else "loaded"
        elif method == "SetUnitProperties":
            self._set(
                arguments[0], {name: pack(from_bytes(bits)) for name, (_, bits) in arguments[2]}
            )
        elif method == "StartTransientUnit":
            self.units[arguments[0]] = {name: value for name, (_, value) in arguments[2]}
        elif arguments[0] == "irqbalance.service":
            assert method == "StopUnit" or self.irqbalance["LoadState"] == "loaded"
            self.irqbalance["ActiveState"] = "active" if method == "StartUnit" else "inactive"
            if os.path.lexists(link := self._host.path(IRQBALANCE_RUNS)):
                os.unlink(link)
        elif arguments[0].endswith(".service"):
            self.started.append(arguments[0])
        elif method == "StartUnit":
            self.start(arguments[0])
        else:
            shutil.rmtree(self._host.path(folder_of(arguments[0])), ignore_errors=True)
            self.units.pop(arguments[0], None)
            self.realize()
        return None

    def load(self, unit):
        """It reads a unit's drop-in only once."""
        text = self._host.get(f"{UNITS}/{unit}.d/zz-tuned-epyc.conf")
        self.units.setdefault(unit, dict(re.findall(r"(Allowed\w+)=(.+)", text)))

    def start(self, unit):
        for name in ["epyc.slice", unit] if unit.startswith("epyc-") else [unit]:
            self.load(name)
            if not self._host.exists(folder_of(name)):
                self._host.put({f"{folder_of(name)}/cgroup.subtree_control": ""})
                self.realize(name)

    def start_irqbalance(self):
        self.irqbalance["ActiveState"] = "active"
        self._host.make_folder("/run/systemd/units")
        os.symlink("id", self._host.path(IRQBALANCE_RUNS))

    def realize(self, *units):
        host = self._host
        is_wanted = any(own.get(name) for own in self.units.values() for name in LIMITS)
        host.switch_cpusets(is_wanted or self.delegates_cpusets)
        for unit in units:
            for name, kind in LIMITS.items():
                # As in the kernel, a cpuset that is in use is not emptied.
                if (value := self.units[unit].get(name)) and host.exists(folder_of(unit)):
                    host.set_cpuset(f"{folder_of(unit)}/cpuset.{kind}", value)

    def _set(self, unit, properties):
        self.units[unit].update(properties)
        for name, value in {} if self._host.is_full else properties.items():
            self._host.put({f"{UNITS}.control/{unit}.d/50-{name}.conf": f"{name}={value}"})
        self.realize(unit)
        if unit.startswith("epyc-") and "epyc.slice" in self.units:
            with contextlib.suppress(OSError):
                self.realize("epyc.slice")

    def _be_there(self):
        if self.absences:
            self.absences -= 1
            raise HostError("The name org.freedesktop.systemd1 has no owner")
