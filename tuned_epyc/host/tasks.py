"""Processes and threads, from /proc."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.tree import Tree

SYSTEMD = 1  # Every service inherits its affinity.
KTHREADD = 2  # This process starts all the other kernel threads.
_PF_KTHREAD = 0x00200000
_PF_NO_SETAFFINITY = 0x04000000
# IRQ threads follow their IRQ. The latency tracers give up when they are moved.
_SELF_PLACED = ("irq/", "osnoise/", "timerlat/", "hwlatd")


class Task(NamedTuple):
    id: int
    name: str
    flags: int
    started: int
    last_cpu: int
    is_running: bool = False

    def __str__(self) -> str:
        # Any user can put a terminal's control codes into a name.
        return f"{repr(self.name)[1:-1]} ({self.id})"

    @property
    def key(self) -> str:
        """Ids get reused. With the start time, one stays unique."""
        return f"{self.id} {self.started}"

    @property
    def is_kernel(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def is_movable(self) -> bool:
        return not self.flags & _PF_NO_SETAFFINITY


def read(tree: Tree, thread: int) -> Task | None:
    # A name may hold spaces and brackets, so the fields are counted from the last bracket.
    head, _, tail = tree.get(f"/proc/{thread}/task/{thread}/stat").rpartition(") ")
    if not head:
        return None
    fields = tail.split()
    flags, started, last_cpu = (int(fields[n]) for n in (6, 19, 36))
    return Task(thread, head.partition(" (")[2], flags, started, last_cpu, fields[0] == "R")


def find(tree: Tree, key: str) -> Task | None:
    task = read(tree, int(key.split()[0]))
    return task if task and task.key == key else None


def environment_of(tree: Tree, process: int | str) -> dict[str, str]:
    with open(tree.path(f"/proc/{process}/environ"), "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
    return {name: value for name, _, value in pairs if name}


def processes_named(tree: Tree, name: str) -> list[int]:
    return [pid for pid in tree.numbered("/proc") if tree.get(f"/proc/{pid}/comm") == name]


def kernel_thread_ids(tree: Tree) -> set[int]:
    if tree.exists(children := "/proc/2/task/2/children"):
        return {KTHREADD, *map(int, tree.get(children).split())}
    return set(tree.numbered("/proc"))


def kernel_thread_names(tree: Tree) -> dict[int, str]:
    return {thread: tree.get(f"/proc/{thread}/comm") for thread in sorted(kernel_thread_ids(tree))}


def napi_threads(tree: Tree, link: str) -> list[Task]:
    """They come in the order of their NAPI ids. Before Linux 5.17 a name is cut at 15 bytes."""
    prefix, numbered = f"napi/{link}-", []
    for thread, name in kernel_thread_names(tree).items():
        match = re.fullmatch(re.escape(prefix) + r"(\d+)|" + re.escape(prefix[:15]), name)
        if match and (task := read(tree, thread)):
            numbered.append((int(match[1] or 0), task))
    return [task for _, task in sorted(numbered)]


def requested_cpus(tree: Tree, thread: int) -> CpuSet:
    """Its affinity with the offline CPUs, which sched_getaffinity leaves out."""
    status = tree.get(f"/proc/{thread}/status")
    return cpuset.parse("".join(re.findall(r"Cpus_allowed_list:\s+(\S+)", status)))


def requested_text(tree: Tree, key: str) -> str:
    task = find(tree, key)
    return cpuset.pack(requested_cpus(tree, task.id)) if task else ""


def movable_kernel_thread(tree: Tree, thread: int) -> Task | None:
    """vhost's threads belong to the cgroup of their VM."""
    task = read(tree, thread)
    if not task or not task.is_kernel or not task.is_movable or task.name.startswith(_SELF_PLACED):
        return None
    cgroups = tree.get(f"/proc/{thread}/cgroup").splitlines()
    return task if all(line.endswith(":/") for line in cgroups) else None
