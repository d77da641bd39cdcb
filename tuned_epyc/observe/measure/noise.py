"""Counts what interrupts each CPU of a pool. It puts no load there."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tuned_epyc.host import cgroups, tasks, tracing
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet, union
from tuned_epyc.observe import interrupts, occupancy, usage
from tuned_epyc.observe.measure.remedies import Cause, Remedies
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import PoolService

_SETTLE_SECONDS, _DRAIN_SECONDS = 0.5, 0.1  # Starting a trace interrupts every CPU.
_MOST_FILTERED = 150  # A filter has 4,096 bytes.
_KINDS = {
    "timer/hrtimer_expire_entry": "timer",
    "timer/timer_expire_entry": "timer",
    "workqueue/workqueue_execute_start": "kernel",
    "csd/csd_function_entry": "ipi",
}
_KIND_OF_EVENT = {event.partition("/")[2]: kind for event, kind in _KINDS.items()}
_ROWS = {"LOC": "tick", "RES": "ipi", "CAL": "ipi", "TLB": "ipi", "IWI": "ipi"}
_LINE = re.compile(r"(?m)^.{16}-\d+ +\[(\d+)\] .*?[\d.]+: (\w+): (.*)$")
_SWITCH = re.compile(r".* ==> next_comm=(.*) next_pid=(\d+) next_prio=\S+")
_FUNCTION = re.compile(r"func(?:tion)?[= ](\w+)")


class Source(NamedTuple):
    cause: Cause
    by_cpu: Mapping[int, int]

    @property
    def total(self) -> int:
        return sum(self.by_cpu.values())


class PoolNoise(NamedTuple):
    pool: str
    cpus: CpuSet
    sources: Sequence[Source]  # The avoidable ones come first, and then the most frequent.


class Report(NamedTuple):
    pools: Sequence[PoolNoise]
    notes: Sequence[str]


class _Tally:
    def __init__(self, host: Host, plan: Plan, cpus: Mapping[str, CpuSet]) -> None:
        self._host, self._plan = host, plan
        self._used_cpus = union(plan.layout.pools.values())
        self._pool_of = {cpu: pool for pool, own in cpus.items() for cpu in own}
        self._remedies = {pool: Remedies(host, plan, pool) for pool in cpus}
        self._causes: dict[tuple[str, str, object], Cause | None] = {}
        self.counts: dict[str, dict[Cause, Counter[int]]] = {p: defaultdict(Counter) for p in cpus}
        self.has_lost_events = False
        self.traced: set[str] = set()
        residents = occupancy.residents(host, plan)
        self._has_own_work = {
            p for p in cpus for r in residents if self._belongs(r.workload.folder, p)
        }
        self.own_threads = [
            n
            for r in residents
            for p in cpus
            if self._belongs(r.workload.folder, p)
            for n in r.threads
        ]

    def _belongs(self, folder: str, pool: str) -> bool:
        units = [s.name for s in self._plan.of(PoolService) if s.pool == pool]
        return occupancy.is_in_slice_of(self._plan, pool, folder) or not {*units}.isdisjoint(
            folder.split("/")
        )

    def add_trace(self, text: str) -> None:
        self.has_lost_events |= " [LOST " in text
        for number, event, rest in _LINE.findall(text):
            if pool := self._pool_of.get(cpu := int(number)):
                match = (
                    _SWITCH.fullmatch(rest) if event == "sched_switch" else _FUNCTION.search(rest)
                )
                key = pool, event, match and match.groups()
                if key not in self._causes:
                    self._causes[key] = match and self._cause_of(pool, event, match)
                if cause := self._causes[key]:
                    self.counts[pool][cause][cpu] += 1

    def _cause_of(self, pool: str, event: str, match: re.Match[str]) -> Cause | None:
        if event == "sched_switch":
            return self._foreign_task(pool, int(match[2]), match[1])
        self.traced.add(event)
        if match[1] == "delayed_work_timer_fn":  # The work that it starts is counted.
            return None
        return self._remedies[pool].of_function(_KIND_OF_EVENT[event], match[1])

    def _foreign_task(self, pool: str, thread: int, name: str) -> Cause | None:
        host, remedies = self._host, self._remedies[pool]
        if re.match(r"kworker/\d|irq/\d|napi/", name):  # Their work, or their IRQ, is counted.
            return None
        if not (task := tasks.read(host, thread)):
            if self._plan.layout.is_closed(pool) or self._plan.layout.isolation == "evict":
                return None  # Only its own work is likely to have run here.
            return remedies.of_task("short-lived processes of unknown units", frozenset())
        folder = cgroups.ROOT + host.get(f"/proc/{thread}/cgroup").rpartition("0::")[2]
        if task.is_kernel and folder == f"{cgroups.ROOT}/":
            is_movable = bool(tasks.movable_kernel_thread(host, thread))
            return remedies.of_kernel_thread(re.sub(r"/\d+$", "", name), is_movable=is_movable)
        cpus = tasks.requested_cpus(host, thread)
        # Under evict, a pool with no work of its own is there for whoever pins a thread into it.
        is_invited = self._plan.layout.isolation == "evict" and pool not in self._has_own_work
        # For an ordinary user, tuned-epyc run can only set the affinity.
        is_invited |= cpus == self._plan.layout.pools[pool] or _is_rank(host, thread)
        if self._belongs(folder, pool) or (is_invited and cpus <= self._used_cpus):
            return None
        return remedies.of_task(usage.name_of(folder) or name, cpus)

    def add_running(self) -> None:
        """A task that has its CPU to itself is never switched to."""
        for resident in occupancy.residents(self._host, self._plan):
            for thread, cpus in resident.threads.items():
                if not cpus.isdisjoint(self._pool_of) and (task := tasks.read(self._host, thread)):
                    pool = self._pool_of.get(task.last_cpu)
                    if (
                        pool
                        and task.is_running
                        and (cause := self._foreign_task(pool, thread, task.name))
                    ):
                        self.counts[pool][cause][task.last_cpu] += 1

    def add_interrupts(self, rise: Mapping[tuple[str, int], int]) -> None:
        """The trace tells more of timers and function calls than their rows do."""
        covered = {"LOC", "MCP"} if "hrtimer_expire_entry" in self.traced else set()
        covered |= {"CAL", "TLB"} if "csd_function_entry" in self.traced else set()
        for (row, cpu), count in rise.items():
            pool = self._pool_of[cpu]
            if (key := (pool, "row", row)) not in self._causes:
                remedies = self._remedies[pool]
                self._causes[key] = (
                    remedies.of_irq(int(row))
                    if row.isdecimal()
                    else remedies.of_function(_ROWS.get(row, "kernel"), row)
                )
            if (cause := self._causes[key]) and row not in covered:
                self.counts[pool][cause][cpu] += count


def watch(
    host: Host,
    plan: Plan,
    cpus: Mapping[str, CpuSet],
    seconds: float,
    progress: Callable[[float], None],
) -> Report:
    """cpus has the online ones of each pool to watch."""
    tally, everything, notes = _Tally(host, plan, cpus), union(cpus.values()), []
    with contextlib.ExitStack() as stack:
        drain: Callable[[], str] = str
        if tracing.is_available(host):
            unseen = " && ".join(
                f"next_pid != {n}" for n in (0, *tally.own_threads[:_MOST_FILTERED])
            )
            filters = {**dict.fromkeys(_KINDS, ""), "sched/sched_switch": unseen}
            drain = stack.enter_context(tracing.traced(host, everything, filters))
            time.sleep(_SETTLE_SECONDS)
            drain()
        else:
            notes.append(
                "without root and tracefs, timers are not told apart, and tasks are only sampled"
            )
        before, started = interrupts.counts(host, everything), time.monotonic()
        while (left := started + seconds - time.monotonic()) > 0:
            progress(1 - left / seconds)
            time.sleep(min(left, _DRAIN_SECONDS))
            tally.add_trace(drain())
        tally.add_interrupts(interrupts.counts(host, everything) - before)
    tally.add_running()
    if tally.has_lost_events:
        notes.append("the trace overflowed, so the real counts of timers and tasks are higher")
    return Report([_summed(pool, own, tally.counts[pool]) for pool, own in cpus.items()], notes)


def _is_rank(host: Host, thread: int) -> bool:
    with contextlib.suppress(OSError):
        return "EPYC_NICS" in tasks.environment_of(host, thread)
    return False


def _summed(pool: str, cpus: CpuSet, counts: Mapping[Cause, Counter[int]]) -> PoolNoise:
    sources = [Source(cause, dict(sorted(by_cpu.items()))) for cause, by_cpu in counts.items()]
    return PoolNoise(
        pool, cpus, sorted(sources, key=lambda s: (not s.cause.is_avoidable, -s.total, s.cause))
    )
