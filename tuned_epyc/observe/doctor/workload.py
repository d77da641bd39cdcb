"""Finds signs that the running work lacks CPU time, or is far from its memory."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from tuned_epyc.errors import some
from tuned_epyc.host import tasks
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.observe.usage import mapped_by_node, share_of_time
from tuned_epyc.policy.values import format_size

_NOTABLE_PAGES_A_SECOND = 256
_SATURATED, _FLOODED = 0.9, 0.7  # Shares of the time: for all work, and for interrupts alone.
_LARGE_PROCESS = 512 << 20
# Reading numa_maps walks a process's page tables, so only the largest few are looked at.
_MOST_PROCESSES = 16


def counters(exam: Exam) -> Iterator[Advice]:
    for name, counter, summary, remedy in (
        (
            "numa-miss",
            "numa_miss",
            "memory is being allocated on other nodes than the one that was asked for",
            "find the full node with numastat -m; spread the work, or reserve fewer pages on it",
        ),
        (
            "direct-reclaim",
            "pgscan_direct",
            "allocations are stalling to reclaim memory",
            "leave more memory free, and keep epyc_zone_reclaim off",
        ),
    ):
        if exam.rise[counter] > _NOTABLE_PAGES_A_SECOND * exam.seconds:
            evidence = f"{counter} rose by {exam.rise[counter]} pages in {exam.seconds:g} s"
            yield Advice(name, summary, evidence, remedy)


def saturated_housekeeping(exam: Exam) -> Iterator[Advice]:
    if not (layout := exam.isolating_layout):
        return

    share = partial(share_of_time, exam.rise)
    housekeeping = layout.housekeeping
    flooded = frozenset(cpu for cpu in housekeeping if share("interrupts", [cpu]) >= _FLOODED)
    # Under steer, work that fills the whole machine fills housekeeping too.
    is_crowded = layout.isolation != "steer" or share("busy", layout.pool_cpus) < _SATURATED
    if flooded:
        evidence = f"CPUs {pack(flooded)} spent {share('interrupts', flooded):.0%} on interrupts"
    elif is_crowded and share("busy", housekeeping) >= _SATURATED:
        evidence = f"CPUs {pack(housekeeping)} were {share('busy', housekeeping):.0%} busy"
    else:
        return
    yield Advice(
        "housekeeping-busy",
        "housekeeping is saturated, so interrupts and the host's own work must wait",
        f"{evidence} for {exam.seconds:g} s",
        "widen epyc_housekeeping or epyc_irq_cpus, or move work into a pool",
    )


def far_memory(exam: Exam) -> Iterator[Advice]:
    if len(exam.machine.nodes) == 1:
        return
    is_balancing = int(exam.host.get("/proc/sys/kernel/numa_balancing") or 0) & 1
    for pid in _largest_processes(exam):
        with contextlib.suppress(ProcessLookupError):
            task, near = (
                tasks.read(exam.host, pid),
                exam.machine.memory_nodes(_cpus_used(exam, pid)),
            )
            memory = mapped_by_node(exam.read(f"/proc/{pid}/numa_maps").splitlines())
            far = {node: size for node, size in memory.items() if node not in near}
            if task and sum(far.values()) >= max(_LARGE_PROCESS, sum(memory.values())) / 2:
                state = "" if is_balancing else ", and NUMA balancing is off"
                yield Advice(
                    "far-memory",
                    f"{task} has most of its memory far from its CPUs{state}",
                    f"it runs on node {pack(near)}, with "
                    + some(f"{format_size(size)} on node {node}" for node, size in far.items()),
                    f"migratepages {pid} {pack(frozenset(far))} {pack(near)}, and start it bound"
                    + ("" if is_balancing else "; for unbound work set epyc_numa_balancing=on"),
                )


def _largest_processes(exam: Exam) -> list[int]:
    sizes = Counter[int]()
    for pid in exam.host.numbered("/proc"):
        found = re.findall(r"(?:VmRSS|HugetlbPages):\s+(\d+)", exam.host.get(f"/proc/{pid}/status"))
        sizes[pid] = sum(map(int, found)) << 10
    return [pid for pid, size in sizes.most_common(_MOST_PROCESSES) if size >= _LARGE_PROCESS]


def _cpus_used(exam: Exam, pid: int) -> CpuSet:
    threads = (tasks.read(exam.host, thread) for thread in exam.host.numbered(f"/proc/{pid}/task"))
    return frozenset(thread.last_cpu for thread in threads if thread)


CHECKS = (counters, saturated_housekeeping, far_memory)
