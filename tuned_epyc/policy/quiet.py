"""quiet.NAME: stops the timers and interrupts that the kernel lets us stop on a pool."""

from __future__ import annotations

from tuned_epyc.machine.cpuset import union
from tuned_epyc.policy import values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.settings import DeadlineServer, QuietKnob, Unwatched

QUIET = Option(
    "quiet.NAME", values.switch, "off", "on stops every avoidable kernel timer on a pool's CPUs"
)
SCHEDULER_DEBUG = "/sys/kernel/debug/sched"
# The kernel has these only for the whole host. Each row is a name, a file, a value and a reason.
_HOST_WIDE = (
    ("rcu_normal", "/sys/kernel/rcu_normal", "1", "expedited RCU interrupts every busy CPU"),
    (
        "machine check polling",
        "/sys/devices/system/machinecheck/machinecheck0/check_interval",
        "0",
        "it is a timer on each CPU",
    ),
)
# The fair server took its place in Linux 6.12. There it also admits deadline work, by a count that
# goes wrong at each rebuild of the balancers, and then refuses to stop a server.
_THROTTLE = (
    "kernel.sched_rt_runtime_us",
    "/proc/sys/kernel/sched_rt_runtime_us",
    "-1",
    "it takes 50 ms of each second from a real-time thread",
)


def plan(draft: Draft, options: Options) -> None:
    layout, section, servers = draft.layout, options.section, draft.facts.deadline_servers
    cpus = union(layout.owned_by(pool) for pool in layout.pools if options.get(QUIET, pool))
    if not cpus:
        return
    reason = "it is a timer on each busy CPU"
    draft.settings.append(Unwatched(section, reason, "lockup watchdog", cpus))
    draft.settings += [DeadlineServer(section, reason, name, cpus) for name in servers]
    for name, path, value, why in (
        _HOST_WIDE if draft.facts.has_sound_servers else (*_HOST_WIDE, _THROTTLE)
    ):
        draft.settings.append(QuietKnob(section, why, name, (path,), value, 0, optional=True))
