"""Runs inside the guest: reads the kernel's state with none of the product's code.

With "watch KEY..." it polls those parts until /run/stop-watching exists, and prints each state seen.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from glob import glob

import schedutils

PF_WQ_WORKER = 0x20
KNOBS = [
    "/proc/sys/kernel/numa_balancing",
    "/proc/sys/vm/zone_reclaim_mode",
    "/sys/kernel/mm/ksm/run",
    "/sys/kernel/mm/ksm/merge_across_nodes",
    "/proc/irq/default_smp_affinity",
    "/sys/devices/virtual/workqueue/cpumask",
]


def read(path):
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().strip()
    return ""


def cpus(text):
    spans = [[int(n) for n in part.split("-")] for part in text.split(",") if part]
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


def knobs():
    return {os.path.basename(path): read(path) for path in KNOBS}


def pages():
    found = {"2M": {}, "1G": {}}
    for path in sorted(glob("/sys/devices/system/node/node*/hugepages/*/nr_hugepages")):
        if int(read(path)):
            found["2M" if "2048kB" in path else "1G"][path.split("/")[5][4:]] = int(read(path))
    return found


def irqs():
    """By name. Bridges share one, so theirs get the number too."""
    found = {}
    for number in filter(str.isdigit, os.listdir("/proc/irq")):
        if name := read(f"/sys/kernel/irq/{number}/actions"):
            key = f"{name} {number}" if name.startswith("PCIe") else name
            found[key] = cpus(read(f"/proc/irq/{number}/smp_affinity_list"))
    return found


def threads(kernel=False):
    """The affinity of each thread that can be moved."""
    found = {}
    for path in glob("/proc/[0-9]*/task/*/stat"):
        head, _, tail = read(path).rpartition(") ")
        if head:
            thread, name = head.split(" (", 1)
            flags = int(tail.split()[6])
            if bool(flags & 0x200000) == kernel and not flags & 0x4000000:
                with contextlib.suppress(OSError, SystemError):
                    found[f"{name} {thread}"] = schedutils.get_affinity(int(thread))
    return found


def kernel_threads():
    return {name: on for name, on in threads(kernel=True).items() if not name.startswith("irq/")}


def pinned():
    return {name: on for name, on in threads().items() if name.startswith("pinned")}


def slices():
    folders = glob("/sys/fs/cgroup/epyc.slice") + glob("/sys/fs/cgroup/epyc.slice/*.slice")
    return {os.path.basename(f): cpus(read(f"{f}/cpuset.cpus.effective")) for f in folders}


def pools():
    """A pool with its own load balancer no longer counts among the CPUs of epyc.slice."""
    return {name: own for name, own in slices().items() if name != "epyc.slice"}


def partition():
    return read("/sys/fs/cgroup/epyc.slice/cpuset.cpus.partition")


def partitions():
    paths = glob("/sys/fs/cgroup/**/cpuset.cpus.partition", recursive=True)
    return {path.split("/")[-2]: read(path) for path in paths if read(path) != "member"}


def quiet():
    paths = [
        "/proc/sys/kernel/watchdog_cpumask",
        "/proc/sys/kernel/sched_rt_runtime_us",
        "/sys/kernel/rcu_normal",
        "/sys/devices/system/machinecheck/machinecheck0/check_interval",
    ]
    servers = glob("/sys/kernel/debug/sched/*_server/cpu*/runtime")
    stopped = {
        int(path.split("/")[-2][3:]) for path in servers if "fair" in path and read(path) == "0"
    }
    values = {path: read(path) for path in servers}
    return {**{os.path.basename(p): read(p) for p in paths}, **values, "stopped": sorted(stopped)}


def power():
    names = (
        "power/pm_qos_resume_latency_us",
        *(f"cpufreq/scaling_{n}" for n in ("governor", "min_freq", "max_freq")),
    )
    return [
        " ".join(read(f"/sys/devices/system/cpu/cpu{cpu}/{name}") for name in names)
        for cpu in range(16)
    ]


def deep_sleeps():
    return [
        int(read(f"/sys/devices/system/cpu/cpu{cpu}/cpuidle/state2/usage") or 0)
        for cpu in range(16)
    ]


def resctrl():
    """Gives the CPUs and the lines of each group, without the kernel's padding."""
    folders = map(os.path.dirname, glob("/sys/fs/resctrl/**/schemata", recursive=True))
    return {
        os.path.basename(f): [
            read(f"{f}/cpus_list"),
            *sorted(re.sub(r"(?<==)[ 0]+(?=\w)", "", read(f"{f}/schemata")).split()),
        ]
        for f in folders
    }


def queue_counts():
    return {
        os.path.basename(nic): len(glob(f"{nic}/queues/rx-*")) for nic in glob("/sys/class/net/en*")
    }


def system_cpus():
    return cpus(read("/sys/fs/cgroup/system.slice/cpuset.cpus.effective") or "0-15")


def files():
    patterns = "systemd/system*/*.d/*", "systemd/system/irqbalance*", "tuned-epyc/*.json*"
    lasting = glob("/etc/tuned-epyc")
    return sorted(path for pattern in patterns for path in glob(f"/run/{pattern}")) + lasting


def irqbalance():
    show = ["systemctl", "show", "--value", "-p", "LoadState,ActiveState", "irqbalance"]
    return " ".join(
        subprocess.run(show, capture_output=True, text=True, check=False).stdout.split()
    )


def masks():
    """Of every task, with its offline CPUs. Workers follow their work, and IRQ threads their IRQ."""
    found = {}
    for path in glob("/proc/[0-9]*/task/*/status"):
        fields = dict(line.split(":\t", 1) for line in read(path).splitlines() if ":\t" in line)
        flags = read(f"{os.path.dirname(path)}/stat").rpartition(") ")[2].split()[6:7]
        if flags and not int(flags[0]) & PF_WQ_WORKER and not fields["Name"].startswith("irq/"):
            found[f"{fields['Name']} {fields['Pid']}"] = fields["Cpus_allowed_list"]
    return found


def masks_of_irq_threads():
    """By the name of the IRQ."""
    found = {}
    for path in glob("/proc/[0-9]*/status"):
        if match := re.search(r"(?s)^Name:\tirq/(\d+)-.*Cpus_allowed_list:\t(\S+)", read(path)):
            found[read(f"/sys/kernel/irq/{match[1]}/actions")] = match[2]
    return found


def cpusets():
    names = "cpuset.cpus", "cpuset.mems", "cpuset.cpus.partition", "cgroup.subtree_control"
    found = {}
    for folder, _, _ in os.walk("/sys/fs/cgroup"):
        cpu_list, nodes, state, controllers = (read(f"{folder}/{name}") for name in names)
        if cpu_list or nodes or state or "cpuset" in controllers or "epyc" in folder:
            found[folder] = [cpu_list, nodes, state, "cpuset" in controllers]
    return found


def queue_maps():
    paths = glob("/sys/class/net/*/queues/*/?ps_cpus")
    return {path: read(path) for path in paths if read(path).strip("0,")}


def units():
    show = ["systemctl", "list-units", "--plain", "--no-legend", "-t", "service,slice"]
    lines = subprocess.check_output(show, text=True).splitlines()
    return {line.split()[0]: line.split()[1:4] for line in lines}


def reloads():
    show = ["journalctl", "-qb", "-o", "cat", "_PID=1"]
    return subprocess.check_output(show, text=True).count("Reloading")


def snapshot(keys):
    return json.dumps({key: globals()[key]() for key in keys}, sort_keys=True)


if sys.argv[1] == "watch":
    seen, polls = set(), 0
    while not os.path.exists("/run/stop-watching"):
        seen.add(snapshot(sys.argv[2:]))
        polls += 1
        time.sleep(0.05)  # The guest has one emulator thread to share.
        if polls == 1:
            open("/run/watching", "w").close()
    print(json.dumps({"polls": polls, "seen": [json.loads(state) for state in seen]}))
else:
    print(snapshot(sys.argv[1:]))
