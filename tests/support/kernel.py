"""A fake kernel and systemd over a folder, for what a guest cannot show."""

import errno
import os
import re
import shutil
from collections import Counter
from pathlib import Path

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import mask, pack, parse

from .machines import put, write_tree

CGROUPS = "/sys/fs/cgroup"
UNITS = "/run/systemd/system"
IRQBALANCE_RUNS = "/run/systemd/units/invocation:irqbalance.service"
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
        self.irqbalance = {"LoadState": "loaded", "ActiveState": "active"}
        self.refuses_reload = False
        self.tuned = None  # Its controller, while it runs.
        self.jobs = {}  # The type of systemd's job, by unit.
        self.unit_properties = {}  # What an administrator has configured, by unit.
        self.keeps_pins = linux != "6.1"
        self.pins = {}  # What was last asked for, by thread.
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
        """All that a rollback must bring back. A cpuset that allows everything counts as none."""
        paths = [
            *Path(self.root).glob("proc/sys/*/*"),
            *Path(self.root).glob("proc/irq/**/*affinity*"),
            *Path(self.root).glob("sys/**/nr_hugepages"),
            *Path(self.root).glob("sys/kernel/mm/ksm/*"),
            *Path(self.root).glob("sys/devices/virtual/workqueue/*"),
            *Path(self.root).glob("sys/fs/cgroup/**/cpuset.cpus.effective"),
            *Path(self.root).glob("run/systemd/**/*.*"),
        ]
        files = {str(path): path.read_text().strip() if path.is_file() else "" for path in paths}
        return files, {n: cpus for n, (_, cpus) in self.threads.items()}, dict(self.irqbalance)

    def _change(self, *what):
        if self.dies_after is not None and len(self.changes) >= self.dies_after:
            raise Killed
        self.changes.append(what)

    def save(self, name, text):
        self._change("save", name)
        if self.is_full and name.startswith("/run"):
            refuse(errno.ENOSPC)
        super().save(name, text)

    def remove(self, name):
        if os.path.lexists(self.path(name)):
            self._change("remove", name)
        super().remove(name)

    def symlink(self, name, target):
        self._change("symlink", name)
        super().symlink(name, target)

    def affinity(self, thread):
        return self.threads[thread][1]

    def set_affinity(self, thread, cpus):
        self._change("pin", thread)
        allowed = self.cpus(f"{CGROUPS}{self.threads[thread][0]}/cpuset.cpus.effective")
        self.threads[thread][1] = allowed & frozenset(cpus) or refuse(errno.EINVAL)
        self.pins[thread] = frozenset(cpus)

    def write(self, name, value):
        self._change("write", name, str(value))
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
        self.put({name: value, **({f"{name}.effective": value} if name.endswith(".mems") else {})})
        if name.startswith(CGROUPS):
            self._settle_cgroups()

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
        unit = re.sub("_(..)", lambda match: chr(int(match[1], 16)), os.path.basename(path))
        if name == "Job":
            return [1, path] if unit in self.jobs else [0, "/"]
        if name == "JobType":
            return self.jobs[unit]
        own = self.unit_properties.get(unit, {})
        if name in ("AllowedCPUs", "AllowedMemoryNodes", "CPUAffinity"):
            return [*sum(1 << cpu for cpu in parse(own.get(name, ""))).to_bytes(128, "little")]
        usual = {"DropInPaths": [], "FragmentPath": "/usr/lib", "Slice": "system.slice"}
        return {**usual, **self.irqbalance, **own}[name]

    def call_systemd(self, path, interface, method, *texts):
        self._change("systemd", method, *texts)
        if method == "Reload":
            if self.refuses_reload or self.is_full:
                raise HostError("systemd failed at Reload")
            is_masked = os.path.islink(self.path(f"{UNITS}/irqbalance.service"))
            self.irqbalance["LoadState"] = "masked" if is_masked else "loaded"
        for unit in texts[:1]:
            folder = self.path(f"{CGROUPS}/{'epyc.slice/' * unit.startswith('epyc-')}{unit}")
            if unit == "irqbalance.service":
                assert method == "StopUnit" or self.irqbalance["LoadState"] == "loaded"
                self.irqbalance["ActiveState"] = "active" if method == "StartUnit" else "inactive"
                Host.remove(self, IRQBALANCE_RUNS)
            elif method == "StartUnit":
                os.makedirs(folder, exist_ok=True)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        for folder in self._cgroups()[1:]:
            if method != "Reload" and os.path.basename(folder) not in (*texts, "epyc.slice"):
                continue
            text = self.get(f"{UNITS}/{os.path.basename(folder)}.d/zz-tuned-epyc.conf")
            # As in the kernel, a cpuset that is in use is not emptied.
            if cpus := re.findall(r"AllowedCPUs=(.+)", text):
                self.put({f"{folder}/cpuset.cpus": cpus[-1]})
            for nodes in re.findall(r"AllowedMemoryNodes=(.+)", text):
                self.put({f"{folder}/cpuset.mems": nodes, f"{folder}/cpuset.mems.effective": nodes})
        self._settle_cgroups()

    def call_tuned(self, method, *arguments):
        if not self.tuned:
            raise HostError("The name com.redhat.tuned is not activatable")
        return getattr(self.tuned, method)(*arguments)

    def start_irqbalance(self):
        self.irqbalance["ActiveState"] = "active"
        self.make_folder("/run/systemd/units")
        os.symlink("id", self.path(IRQBALANCE_RUNS))

    def _cgroups(self):
        return [folder[len(self.root) :] for folder, _, _ in os.walk(self.path(CGROUPS))]

    def _settle_cgroups(self):
        pools = f"{CGROUPS}/epyc.slice"
        if self.exists(pools) and not self.exists(f"{pools}/cpuset.cpus.partition"):
            self.put(
                {f"{pools}/cpuset.cpus.partition": "member", f"{pools}/cgroup.subtree_control": ""}
            )
        is_partition = self.get(f"{pools}/cpuset.cpus.partition") == "root"
        taken = self.cpus(f"{pools}/cpuset.cpus") if is_partition else frozenset()
        for folder in self._cgroups():
            above = self.cpus(f"{os.path.dirname(folder)}/cpuset.cpus.effective")
            above = {CGROUPS: self.cpus_online - taken, pools: self.cpus_online}.get(folder, above)
            cpus, before = (
                self.cpus(f"{folder}/cpuset.cpus") & above or above,
                self.cpus(f"{folder}/cpuset.cpus.effective"),
            )
            if cpus != before:
                self.put({f"{folder}/cpuset.cpus.effective": pack(cpus)})
                for number, thread in self.threads.items():
                    if before and CGROUPS + thread[0] == folder:
                        thread[1] = (self.keeps_pins and self.pins[number] & cpus) or cpus

    def start_service(self, thread, name, unit="system.slice"):
        folder = f"/{'epyc.slice/' * unit.startswith('epyc-')}{unit}"
        self.put({f"{CGROUPS}{folder}/cgroup.events": "populated 1"})
        if folder.startswith("/epyc.slice"):
            self.put({f"{CGROUPS}/epyc.slice/cgroup.events": "populated 1"})
        self.add_thread(thread, name, self.cpus_online, f"{folder}/{name}.service")
        self._settle_cgroups()
        self.threads[thread][1] = self.cpus(f"{CGROUPS}{folder}/cpuset.cpus.effective")

    def set_online(self, cpus):
        self.put({"/sys/devices/system/cpu/online": cpus})
        self.cpus_online = parse(cpus)
        self._settle_cgroups()

    def irq_load(self):
        irqs = self.numbered("/proc/irq")
        return Counter(self.read(f"/proc/irq/{irq}/smp_affinity_list") for irq in irqs)
