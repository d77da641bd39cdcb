"""Says what would stop each thing that interrupts a pool, or that nothing can."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import NamedTuple

from tuned_epyc.host.drivers.boot import NOHZ_FULL
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.devices import affinity_file, read_irqs
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import Route, Unwatched


class Cause(NamedTuple):
    kind: str  # tick, timer, ipi, device, kernel or task.
    name: str
    remedy: str
    is_avoidable: bool = True


_QUIET, _BOOT, _OWN, _NONE = "quiet", "boot", "own", "none"
# By a glob of the kernel's function, or of a row of /proc/interrupts: a name, and what stops it.
_KNOWN = {
    "dl_task_timer": ("fair server", _QUIET),
    "inactive_task_timer": ("fair server", _QUIET),
    "sched_rt_period_timer": ("real-time throttling", _QUIET),
    "watchdog_timer_fn": ("lockup watchdog", _QUIET),
    "mce_timer_fn": ("machine check polling", _QUIET),
    "*rcu_exp*": ("expedited RCU", _QUIET),
    "clocksource_watchdog": ("clocksource watchdog", _BOOT),
    "vmstat_update": ("memory statistics", _BOOT),
    "lru_add_drain*": ("draining of page lists", _BOOT),
    "do_sync_core": ("patching of kernel code", "add an empty [rtentsk] section to the profile"),
    "aperfmperf*": ("a read of its frequency", "stop the monitor that reads /proc/cpuinfo"),
    "mbm_handle_overflow": ("resctrl's counters", "remove the epyc_cache sections"),
    "sched_cfs_*_timer": ("CPU quota", "remove the CPUQuota= of this pool and its services"),
    "psi_*": ("pressure accounting", _BOOT),
    "process_timeout": ("sleeps of kernel threads", _BOOT),
    "hrtimer_wakeup": ("a task's own sleep", _OWN),
    "it_real_fn": ("a task's own timer", _OWN),
    "posix_timer_fn": ("a task's own timer", _OWN),
    "timerfd_tmrproc": ("a task's own timer", _OWN),
    "tcp_*": ("TCP timers", _OWN),
    "sched_ttwu_pending": ("wake-ups from other CPUs", _OWN),
    "flush_tlb_func*": ("TLB flushes", _OWN),
    "NMI": ("NMI watchdog or perf", _QUIET),
    "MCP": ("machine check polling", _QUIET),
    "RES": ("reschedules", _OWN),
    "TLB": ("TLB flushes", _OWN),
    "CAL": ("function calls", _NONE),
    "IWI": ("deferred IRQ work", _NONE),
    "LOC": ("ticks and timers", _BOOT),
}
_TICKS = (
    "tick_sched_timer",
    "tick_nohz_handler",
    "tick_nohz_highres_handler",
    "tick_nohz_lowres_handler",
)


class Remedies:
    def __init__(self, tree: Tree, plan: Plan, pool: str) -> None:
        self._tree, self._plan, self._pool = tree, plan, pool
        self._cpus = plan.layout.owned_by(pool)
        self._routes = {route.irq: route for route in plan.of(Route)}
        self._is_quiet = any(self._cpus <= own.cpus for own in plan.of(Unwatched))
        self._is_tickless = self._cpus <= cpuset.parse(tree.get(NOHZ_FULL).replace("(null)", ""))
        self._again = f"run tuned-adm profile {plan.profile}"
        booted = "epyc-boot" in plan.profile.split()
        self._boot = "reboot" if booted else f"{self._again} epyc-boot, and reboot"

    def of_function(self, kind: str, function: str) -> Cause:
        if function in _TICKS and self._is_tickless:
            return Cause("tick", "scheduler tick", "it stops only while one task runs alone", False)
        if function in _TICKS:
            return Cause("tick", "scheduler tick", self._boot)
        known = (row for glob, row in _KNOWN.items() if fnmatchcase(function, glob))
        # A CPU that ticks keeps its old timers and, from Linux 6.9 on, runs those of idle CPUs.
        name, way = next(known, (function, _BOOT if kind == "timer" else _NONE))
        if way == _QUIET and not self._is_quiet:
            return Cause(kind, name, f"set quiet.{self._pool}=on")
        if way == _BOOT and not self._is_tickless:
            return Cause(kind, name, self._boot)
        if way == _OWN:
            return Cause(kind, name, "work that runs or ran on these CPUs asked for it", False)
        if way in (_QUIET, _BOOT, _NONE):
            return Cause(kind, name, "no setting stops it", False)
        return Cause(kind, name, way)

    def of_irq(self, number: int) -> Cause:
        irq, route = next(read_irqs(self._tree, [number]), None), self._routes.get(number)
        name = f"{irq.name if irq else 'a device that has gone'} (IRQ {number})"
        if (irq and irq.managed) or (route and route.managed):
            is_shared = self._tree.cpus(affinity_file(number)) & self._plan.layout.housekeeping
            if is_shared and not self._is_tickless:
                return Cause("device", name, self._boot)
            remedy = (
                "the kernel completes I/O where it was started, so do that I/O outside the pool"
            )
            return Cause("device", name, remedy)
        if route and route.cpus & self._cpus:
            return Cause("device", name, f"[{route.section}] puts it here", False)
        if route:
            return Cause("device", name, f"something has moved it here; {self._again}")
        if name.startswith("vfio"):
            return Cause("device", name, "the VM or program that has the device places it", False)
        remedy = (
            "name its device in an epyc_irq section" if self._routes else "set epyc_irq_cpus=auto"
        )
        return Cause("device", name, f"no section routes it; {remedy}")

    def of_kernel_thread(self, name: str, *, is_movable: bool) -> Cause:
        if is_movable:
            return Cause("kernel", name, f"something has moved it here; {self._again}")
        return Cause("kernel", name, "it belongs to its CPU, and no setting stops it", False)

    def of_task(self, owner: str, cpus: CpuSet) -> Cause:
        isolation = self._plan.layout.isolation
        if isolation == "confine":
            return Cause("task", owner, f"confine should keep it out; {self._again}")
        is_pinned = bool(cpus) and not cpus & self._plan.layout.housekeeping
        mode = "confine" if is_pinned or isolation == "evict" else "evict or confine"
        other = f", or name it in units.{self._pool} if it belongs here" * owner.endswith(
            ".service"
        )
        return Cause("task", owner, f"set isolation={mode}{other}")
