"""A fake kernel over a folder, for what a guest cannot show."""

import errno
import os
import re
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import mask, pack, parse

from .machines import put, write_tree
from .systemd import CGROUPS, UNITS, FakeSystemd, folder_of

KERNEL_THREAD = 0x200000


class Killed(BaseException):
    pass


def refuse(number):
    raise OSError(number, os.strerror(number))


class FakeHost(Host):
    """Both kernels have partitions. On 6.1 a cpuset change erases pins, and 6.12 keeps them."""

    def __init__(self, root, machine, linux="6.1"):
        super().__init__(str(write_tree(machine, root)))
        self.cpus_online = machine.cpus
        self.changes = []
        self.dies_after = None  # A count of changes.
        self.is_full = False  # The disk under /run.
        self.refusing_irqs = {}  # An errno, by IRQ.
        self.denied, self.denial = (), errno.EACCES  # What a security policy will not open.
        self.free_vectors = {}  # By CPU. The others have plenty.
        self.grants = {}  # By node: the most pages that it gives, before each compaction and after.
        self.systemd = FakeSystemd(self)
        self.tuned = None  # Its controller, while it runs.
        self.keeps_pins = linux != "6.1"
        self.pins = {}  # What was last asked for, by thread.
        self._taken = frozenset()  # By the partition.
        self.threads = {}  # The cgroup and affinity, by id.
        self.put(
            {
                "/proc/sys/kernel/osrelease": f"{linux}.0",
                "/proc/sys/kernel/numa_balancing": 1,
                "/proc/sys/vm/zone_reclaim_mode": 1,
                "/sys/kernel/mm/ksm/run": 0,
                "/proc/cmdline": "quiet",
                "/sys/devices/system/cpu/nohz_full": "(null)",
                "/proc/irq/default_smp_affinity": mask(machine.cpus),
                "/sys/devices/virtual/workqueue/cpumask": mask(machine.cpus),
                f"{CGROUPS}/cgroup.controllers": "cpuset memory",
                f"{CGROUPS}/cgroup.subtree_control": "",
                f"{UNITS}/other.service": "",
            }
        )
        if self.keeps_pins:
            self.put({f"{CGROUPS}/cpuset.cpus.isolated": ""})
        self.add_thread(2, "kthreadd", machine.cpus, "", KERNEL_THREAD)
        self.add_thread(30, "kswapd0", machine.nodes[0].cpus, "", KERNEL_THREAD)
        self.add_thread(100, "free", machine.cpus, "/system.slice")
        self.add_thread(101, "pinned) (", {min(machine.cpus)}, "/system.slice")
        self.add_thread(102, "pooled", {max(machine.cpus)}, "/user.slice")
        self._settle_cgroups()

    def put(self, files):
        put(self.root, files)

    def add_thread(self, thread, name, cpus, cgroup, flags=0):
        self.threads[thread] = [cgroup, frozenset(cpus)]
        self.pins[thread] = frozenset(cpus)
        fields = ["S", *"00000", flags, *"0" * 12, thread, *"0" * 16, min(cpus)]
        members = [n for n, (own, _) in self.threads.items() if own == cgroup]
        self.put(
            {
                f"/proc/{thread}/task/{thread}/stat": f"{thread} ({name}) {' '.join(map(str, fields))}",
                f"/proc/{thread}/comm": name,
                f"/proc/{thread}/status": f"Cpus_allowed_list:\t{pack(frozenset(cpus))}",
                f"/proc/{thread}/cgroup": f"0::{cgroup or '/'}",
                f"{CGROUPS}{cgroup}/cgroup.threads": "\n".join(map(str, members)),
                f"{CGROUPS}{cgroup}/cgroup.events": "populated 1",
            }
        )

    def state(self):
        """All that a rollback must bring back."""
        paths = [
            *Path(self.root).glob("proc/sys/*/*"),
            *Path(self.root).glob("proc/irq/**/*affinity*"),
            *Path(self.root).glob("sys/**/nr_hugepages"),
            *Path(self.root).glob("sys/kernel/mm/ksm/*"),
            *Path(self.root).glob("sys/devices/virtual/workqueue/*"),
            *Path(self.root).glob("sys/fs/cgroup/**/cpuset.cpus*"),
            *Path(self.root).glob("sys/devices/**/xps_cpus"),
            *Path(self.root).glob("run/systemd/*/**/*.*"),
        ]
        files = {str(path): path.read_text().strip() if path.is_file() else "" for path in paths}
        return (
            files,
            {n: cpus for n, (_, cpus) in self.threads.items()},
            dict(self.systemd.irqbalance),
        )

    def record(self, *what):
        if self.dies_after is not None and len(self.changes) >= self.dies_after:
            raise Killed
        self.changes.append(what)

    def save(self, name, text):
        self.record("save", name)
        if self.is_full and name.startswith("/run"):
            refuse(errno.ENOSPC)
        super().save(name, text)

    def remove(self, name):
        if os.path.lexists(self.path(name)):
            self.record("remove", name)
        super().remove(name)

    def symlink(self, name, target):
        self.record("symlink", name)
        super().symlink(name, target)

    def affinity(self, thread):
        return self.threads[thread][1] & self.cpus_online

    def set_affinity(self, thread, cpus):
        self.record("pin", thread)
        granted = self._allowed(self.threads[thread][0]) & frozenset(cpus)
        self._place(thread, granted if granted & self.cpus_online else refuse(errno.EINVAL))
        self.pins[thread] = frozenset(cpus)

    def write(self, name, value):
        self.record("write", name, str(value))
        if not self.exists(name):
            refuse(errno.ENOENT)
        if name.startswith(self.denied):
            raise OSError(self.denial, os.strerror(self.denial), name)
        if match := re.fullmatch(r"/proc/irq/(\d+)/smp_affinity_list", name):
            self._route(int(match[1]), parse(value))
        elif match := re.search(r"node(\d+)/hugepages/hugepages-(\d+)kB", name):
            value = self._reserve(name, int(match[1]), int(match[2]), value)
        elif match := re.search(r"node(\d+)/compact", name):
            grants = self.grants.get(int(match[1]), [])
            del grants[: len(grants) > 1]
        if name == f"{CGROUPS}/cgroup.subtree_control":
            self.switch_cpusets(value == "+cpuset")
        elif "/cpuset." in name:
            self.set_cpuset(name, value)
        else:
            self.put({name: str(value).removeprefix("+")})

    def _route(self, irq, cpus):
        if irq in self.refusing_irqs:
            refuse(self.refusing_irqs[irq])
        if not any(self.free_vectors.get(cpu, 1) for cpu in cpus):
            refuse(errno.ENOSPC)
        if len(cpus) == 1 and min(cpus) in self.free_vectors:
            self.free_vectors[min(cpus)] -= 1

    def _reserve(self, name, node, kib, count):
        count = min([count, *self.grants.get(node, [])[:1]])
        taken, info = (
            (count - int(self.read(name))) * kib,
            f"/sys/devices/system/node/node{node}/meminfo",
        )
        text = re.sub(r"MemFree: (\d+)", lambda m: f"MemFree: {int(m[1]) - taken}", self.read(info))
        self.put({info: text, name.replace("nr_", "free_"): count})
        return count

    def get_from_systemd(self, path, interface, name):
        return self.systemd.get(path, name)

    def call_systemd(self, path, interface, method, signature, *arguments):
        return self.systemd.call(method, *arguments)

    def call_tuned(self, method, *arguments):
        if not self.tuned:
            raise HostError("The name com.redhat.tuned is not activatable")
        return getattr(self.tuned, method)(*arguments)

    @property
    def has_cpusets(self):
        return "cpuset" in self.get(f"{CGROUPS}/cgroup.subtree_control")

    def switch_cpusets(self, is_on):
        if is_on != self.has_cpusets:
            self.put({f"{CGROUPS}/cgroup.subtree_control": "cpuset" if is_on else ""})
            for path in Path(self.path(CGROUPS)).glob("*/**/cpuset.*"):
                path.unlink()
            for number, (cgroup, _) in self.threads.items():
                if cgroup:
                    self._fit(number, self.cpus_online)
        self._settle_cgroups()

    def set_cpuset(self, name, value):
        self.put({name: value, **({f"{name}.effective": value} if name.endswith(".mems") else {})})
        self._settle_cgroups()

    def _cgroups(self):
        return [folder[len(self.root) :] for folder, _, _ in os.walk(self.path(CGROUPS))]

    def _settle_cgroups(self):
        pools, taken = f"{CGROUPS}/epyc.slice", frozenset()
        for folder in self._cgroups()[1:] if self.has_cpusets else ():
            new = {"cpus": "", "mems": "", "cpus.partition": "member"}
            if not self.exists(f"{folder}/cpuset.cpus.partition"):
                self.put({f"{folder}/cpuset.{kind}": value for kind, value in new.items()})
        tops = [f"{CGROUPS}/{name}" for name in self.entries(CGROUPS)]
        roots = [top for top in tops if self.get(f"{top}/cpuset.cpus.partition") == "root"]
        for root in roots:
            own = self.cpus(f"{root}/cpuset.cpus")
            if any(self.cpus(f"{other}/cpuset.cpus") & own for other in tops if other != root):
                self.put({f"{root}/cpuset.cpus.partition": "root invalid (not exclusive)"})
            else:
                taken |= own
        for folder in self._cgroups() if self.has_cpusets else [CGROUPS]:
            above = self.cpus(f"{os.path.dirname(folder)}/cpuset.cpus.effective")
            above = {
                CGROUPS: self.cpus_online - taken,
                **dict.fromkeys([pools, *roots], self.cpus_online),
            }.get(folder, above)
            cpus = self.cpus(f"{folder}/cpuset.cpus") & above or above
            if cpus != (before := self.cpus(f"{folder}/cpuset.cpus.effective")):
                self.put({f"{folder}/cpuset.cpus.effective": pack(cpus)})
                is_changed = before and (folder != CGROUPS or taken != self._taken)
                for number, (cgroup, _) in self.threads.items():
                    if is_changed and CGROUPS + cgroup == folder:
                        self._fit(number, cpus)
        self._taken = taken

    def _fit(self, thread, cpus):
        self._place(thread, (self.keeps_pins and self.pins[thread] & cpus) or cpus)

    def _place(self, thread, cpus):
        self.threads[thread][1] = cpus
        status = re.sub(r"Cpus_allowed_list:.*\n?", "", self.get(f"/proc/{thread}/status"))
        self.put({f"/proc/{thread}/status": f"Cpus_allowed_list:\t{pack(cpus)}\n{status}"})

    def _allowed(self, cgroup):
        """Outside every cpuset, 6.12 lets a thread have offline CPUs."""
        if self.keeps_pins and not (cgroup and self.has_cpusets):
            return self.cpus("/sys/devices/system/cpu/possible") - self._taken
        return self.cpus(f"{CGROUPS}{cgroup * self.has_cpusets}/cpuset.cpus.effective")

    def start_service(self, thread, name, unit="system.slice", inherited=None):
        self.systemd.start(unit)
        folder = folder_of(unit)
        self.put({f"{f}/cgroup.events": "populated 1" for f in (folder, os.path.dirname(folder))})
        cgroup = f"{folder.removeprefix(CGROUPS)}/{name}.service"
        self.add_thread(thread, name, inherited or range(1024), cgroup)
        self._settle_cgroups()
        self._fit(thread, self._allowed(cgroup))

    def install_service(self, thread, name):
        """It runs in the slice that systemd has for it now."""
        self.put({f"/etc/systemd/system/{name}.service": "[Service]"})
        own = self.systemd.units.setdefault(f"{name}.service", {"Slice": "system.slice"})
        if thread in self.threads:
            cgroup = self.threads.pop(thread)[0]
            shutil.rmtree(self.path(CGROUPS + cgroup))
        self.start_service(thread, name, own["Slice"])

    @contextmanager
    def busy_process(self):
        self.threads[99] = ["", self.cpus_online]
        yield 99
        del self.threads[99]

    def pool_cpus(self, name):
        """What work in the pool has, or would get."""
        unit = f"epyc-{name}.slice"
        if self.exists(folder_of(unit)):
            return self.get(f"{folder_of(unit)}/cpuset.cpus")
        drop_in = self.get(f"{UNITS}/{unit}.d/zz-tuned-epyc.conf")
        return "".join(re.findall("AllowedCPUs=(.+)", drop_in))

    def set_online(self, cpus):
        self.put({"/sys/devices/system/cpu/online": cpus})
        self.cpus_online = parse(cpus)
        self._settle_cgroups()

    def irq_load(self):
        irqs = self.numbered("/proc/irq")
        return Counter(self.read(f"/proc/irq/{irq}/smp_affinity_list") for irq in irqs)
