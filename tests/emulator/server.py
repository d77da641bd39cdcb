"""A guest with the package installed, driven as an administrator would."""

import json
import shlex
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

from tuned_epyc import __version__

from .guest import Guest, saved_installation
from .shapes import TWO_SOCKETS

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / f"dist/tuned-epyc_{__version__}_all.deb"
LOG = "/var/log/tuned/tuned.log"
EVERYTHING = (
    "knobs",
    "pages",
    "irqs",
    "kernel_threads",
    "slices",
    "system_cpus",
    "files",
    "irqbalance",
)


class Server(Guest):
    def __init__(self, release, shape=TWO_SOCKETS, saved=None):
        super().__init__(release, shape, saved or saved_installation(release, shape, PACKAGE))
        self._probe = self.upload(Path(__file__).with_name("probe.py"))
        self.has_partitions = not release.startswith("bullseye")

    def profile(self, names):
        return self.run(f"tuned-adm profile {names}")

    def activate(self, names):
        """Applies a profile that has nothing to complain of, and verifies it."""
        assert self.profile(names) == ""
        self.verify()

    def verify(self, when_applied=False):
        """when_applied waits for an apply that no tuned-adm is waiting for."""
        if when_applied:
            self.attempt("timeout 30 sh -c 'until tuned-adm verify; do sleep 0.5; done'")
        said = self.attempt(f"grep CONSOLE {LOG} | tail -n 5").output if when_applied else ""
        with self.log() as log:
            result = self.attempt("tuned-adm verify")
        assert result.status == 0, said + log.errors

    def verify_errors(self):
        """What the log says of a verify that must fail."""
        with self.log() as log:
            assert self.attempt("tuned-adm verify").status == 1
        return log.errors

    def set_smt(self, state):
        self.run(f"echo {state} >/sys/devices/system/cpu/smt/control")

    def off(self):
        self.run("tuned-adm off")

    @contextmanager
    def log(self):
        class Log:
            errors = ""

        self.run(f": >{LOG}")
        yield Log
        Log.errors = self.run(f"grep -E 'ERROR|CONSOLE|Traceback' {LOG} || true")

    def variables(self, profile, **values):
        lines = "".join(f"epyc_{name}={value}\n" for name, value in values.items())
        self.write(f"/etc/tuned/{profile}-variables.conf", lines)

    def child(self, parent, text, name="mine"):
        folder = "/etc/tuned/profiles" if self.release.startswith("trixie") else "/etc/tuned"
        self.write(
            f"{folder}/{name}/tuned.conf", f"[main]\ninclude={parent}\n{textwrap.dedent(text)}"
        )

    def state(self, *keys):
        return json.loads(self.run(f"python3 {self._probe} {' '.join(keys or EVERYTHING)}"))

    def get(self, key):
        return self.state(key)[key]

    def json(self, command):
        return json.loads(self.attempt(f"tuned-epyc {command} --json").output)

    def assert_restored(self, before):
        """Kernel threads come and go, so only those of both moments are compared."""
        after = self.state(*before)
        for state, other in ((after, before), (before, after)):
            threads = state.get("kernel_threads", {})
            for name in threads.keys() - other.get("kernel_threads", {}).keys():
                del threads[name]
        assert after == before

    @contextmanager
    def watching(self, *keys):
        """Asserts that a polling watcher sees these parts of the kernel's state never change."""
        self.run(
            f"rm -f /run/*watching; python3 {self._probe} watch {' '.join(keys)} >/run/seen &"
            "until [ -e /run/watching ]; do sleep 0.1; done"
        )
        yield
        seen = self.run(
            "touch /run/stop-watching; until [ -s /run/seen ]; do sleep 0.1; done; cat /run/seen"
        )
        report = json.loads(seen)
        assert report["polls"] > 10
        assert len(report["seen"]) == 1, report["seen"]

    def eventually(self, key, holds, seconds=5):
        """The last look starts once the seconds are over."""
        deadline = time.monotonic() + seconds
        while True:
            is_last = time.monotonic() > deadline
            if holds(value := self.get(key)):
                return value
            assert not is_last, value

    def service(self, name, command="sleep infinity", **properties):
        """Starts a service, and returns its process id."""
        flags = " ".join(f"-p {key}={shlex.quote(value)}" for key, value in properties.items())
        self.run(f"systemd-run -q --service-type=exec --unit {name} {flags} {command}")
        return self.main_pid(name)

    def install_service(self, name, command="sleep infinity", lines=""):
        """It is enabled, so a boot starts it. Of a template, the instance main is."""
        text = f"[Service]\nExecStart={command}\n{lines}\n[Install]\nWantedBy=multi-user.target\n"
        self.write(f"/etc/systemd/system/{name}.service", text)
        unit = f"{name}main" if name.endswith("@") else name
        self.run(f"systemctl enable -q --now {unit}")
        return self.main_pid(unit)

    def main_pid(self, unit):
        return int(self.run(f"systemctl show --value -p MainPID {unit}"))

    def cgroup_of(self, pid):
        return self.run(f"cut -d: -f3 /proc/{pid}/cgroup")

    def pin(self, name, cpus):
        """Starts a process that its owner has pinned. The probe finds it by its name."""
        self.run(f"cp /bin/sleep /tmp/pinned-{name}")
        pid = self.service(f"pinned-{name}", f"/tmp/pinned-{name} infinity")
        self.run(f"taskset -pc {cpus} {pid}")
        return pid

    def cpus_of(self, pid):
        return json.loads(
            self.run(f"python3 -c 'import schedutils; print(schedutils.get_affinity({pid}))'")
        )

    def irq_number(self, name):
        return int(self.run(f"grep -lx {name} /sys/kernel/irq/*/actions").split("/")[4])
