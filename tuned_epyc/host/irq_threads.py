"""The kernel threads that handle interrupts belong on the CPUs of their IRQ."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable

from tuned_epyc.host import tasks
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.devices import affinity_file


def by_irq(host: Host) -> dict[int, list[int]]:
    threads = defaultdict(list)
    for thread, name in tasks.kernel_thread_names(host).items():
        if match := re.match(r"irq/(\d+)-", name):
            threads[int(match[1])].append(thread)
    return dict(threads)


def cpus_of(host: Host, threads: Iterable[int]) -> CpuSet:
    cpus = set[int]()
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            cpus |= host.affinity(thread)
    return frozenset(cpus)


def bring_along(host: Host, irq: int, threads: Iterable[int]) -> None:
    """The kernel moves them only at the next interrupt. It refuses us the CPUs of a partition."""
    requested = host.cpus(affinity_file(irq))
    cpus = host.cpus(f"/proc/irq/{irq}/effective_affinity_list") & requested or requested
    for thread in threads:
        with contextlib.suppress(OSError):
            if not host.affinity(thread) <= requested:
                host.set_affinity(thread, cpus)


def call_back(host: Host) -> None:
    """Setting an IRQ again has the kernel place its threads. A managed IRQ cannot be set."""
    for irq, threads in by_irq(host).items():
        with contextlib.suppress(OSError):
            host.write(affinity_file(irq), host.read(affinity_file(irq)))
        bring_along(host, irq, threads)
