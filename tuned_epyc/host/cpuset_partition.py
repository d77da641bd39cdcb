"""The cpuset partition, which takes the pools' CPUs away from every other cgroup."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tuned_epyc.errors import some
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.cgroups import POOLS, ROOT
from tuned_epyc.host.system import Host
from tuned_epyc.machine.devices import affinity_file
from tuned_epyc.policy.settings import POOLS_SLICE

_STATE = f"{POOLS}/cpuset.cpus.partition"


def exists(host: Host) -> bool:
    """Valid or not."""
    return host.get(_STATE) not in ("", "member")


def is_needed(host: Host) -> bool:
    """Where none is in force. Never on Linux 5.10, which moves per-CPU threads out of one."""
    is_safe = cgroups.keeps_pins(host) or host.kernel_is_at_least(6, 1)
    return is_safe and host.get(_STATE) != "root"


def make(host: Host) -> None:
    dissolve(host)  # An invalid one does not heal.
    _change(host, "root")


def dissolve(host: Host) -> None:
    if exists(host):
        _change(host, "member")


def faults(host: Host) -> Iterator[str]:
    if is_needed(host):
        pool_cpus = host.cpus(f"{POOLS}/cpuset.cpus")
        others = (name for name in cgroups.children(host, ROOT) if name != POOLS_SLICE)
        rivals = [name for name in others if host.cpus(f"{ROOT}/{name}/cpuset.cpus") & pool_cpus]
        overlap = f", and pool CPUs are in the cpuset of {some(rivals)}" if rivals else ""
        yield f"the cpuset partition is {host.get(_STATE) or 'absent'}{overlap}"


def _change(host: Host, state: str) -> None:
    """The kernel then gives each IRQ's thread all CPUs. Setting the IRQ again calls it back."""
    host.write(_STATE, state)
    for irq in tasks.threaded_irqs(host):
        with contextlib.suppress(OSError):  # The kernel manages it, or it has gone.
            host.write(affinity_file(irq), host.read(affinity_file(irq)))
