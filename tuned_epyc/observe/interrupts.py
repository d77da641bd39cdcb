"""Reads how often each CPU has been interrupted, and by what."""

from __future__ import annotations

from collections import Counter

from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.tree import Tree


def counts(tree: Tree, cpus: CpuSet) -> Counter[tuple[str, int]]:
    """The keys have an IRQ's number or a name such as LOC, and the CPU.

    python-linux-procfs takes the nth column for CPU n, which is wrong once a CPU is offline.
    """
    heading, *lines = tree.get("/proc/interrupts").splitlines() or [""]
    order = [int(name.removeprefix("CPU")) for name in heading.split()]
    columns = [(column, cpu) for column, cpu in enumerate(order) if cpu in cpus]
    found = Counter[tuple[str, int]]()
    for line in lines:
        name, _, rest = line.partition(":")
        if len(fields := rest.split(None, len(order))) > len(order):  # ERR and MIS have one total.
            found.update(
                {(name.strip(), cpu): int(fields[n]) for n, cpu in columns if fields[n] != "0"}
            )
    return found
