"""What a processor's family and model, and the machine's shape, say about an EPYC."""

from __future__ import annotations

from itertools import groupby
from typing import NamedTuple

from tuned_epyc.machine.model import Domain, Machine, Processor, index_by_cpu


class Generation(NamedTuple):
    zen: int
    codename: str

    @property
    def march(self) -> str:
        return f"znver{self.zen}"


# Family, first model, last model. The kernel's arch/x86/kernel/cpu/amd.c has the Zen ranges.
_GENERATIONS = {
    (0x17, 0x00, 0x2F): Generation(1, "Naples"),
    (0x17, 0x30, 0x3F): Generation(2, "Rome"),
    (0x19, 0x00, 0x0F): Generation(3, "Milan"),
    (0x19, 0x30, 0x3F): Generation(3, "Trento"),
    (0x19, 0x20, 0x5F): Generation(3, ""),
    (0x19, 0x10, 0x1F): Generation(4, "Genoa"),
    (0x19, 0x60, 0x6F): Generation(4, "Raphael"),
    (0x19, 0xA0, 0xAF): Generation(4, "Bergamo or Siena"),
    (0x19, 0x70, 0x9F): Generation(4, ""),
    (0x1A, 0x00, 0x1F): Generation(5, "Turin"),
    (0x1A, 0x40, 0x4F): Generation(5, "Grado"),
    (0x1A, 0x50, 0x5F): Generation(6, ""),
    (0x1A, 0x80, 0xAF): Generation(6, ""),
    (0x1A, 0xC0, 0xCF): Generation(6, ""),
    (0x1A, 0xD0, 0xD7): Generation(5, ""),
    (0x1A, 0xD8, 0xEF): Generation(6, ""),
}


def generation(processor: Processor) -> Generation | None:
    if processor.vendor == "AuthenticAMD":
        for (family, first, last), found in _GENERATIONS.items():
            if processor.family == family and first <= processor.model <= last:
                return found if "EPYC" in processor.name else found._replace(codename="")
    return None


def dies(machine: Machine) -> list[list[Domain]]:
    """Groups the L3s that share one link to memory.

    Kernels report the dies only from Zen 4 on. Up to Zen 2, and with Zen 4c, each has two L3s.
    """
    found, die_of = generation(machine.processor), index_by_cpu(machine.dies)
    is_paired = found and (found.zen <= 2 or found.codename.startswith("Bergamo"))
    groups: list[list[Domain]] = []
    for _, run in groupby(machine.domains, lambda domain: (domain.package, domain.node)):
        local = list(run)
        reported: dict[int | None, list[Domain]] = {}
        for domain in local:
            reported.setdefault(die_of.get(min(domain.cpus)), []).append(domain)
        step = 2 if is_paired else 1
        guessed = (local[at : at + step] for at in range(0, len(local), step))
        groups += reported.values() if len(reported) > 1 else guessed
    return groups


def numa_mode(machine: Machine) -> str | None:
    """Names the firmware setting that gives this shape, where one does."""
    found = generation(machine.processor)
    if not found or found.zen == 1 or machine.nodes[0].memory is None:
        return None
    nodes, sockets = sum(1 for node in machine.nodes if node.cpus), len(machine.packages)
    modes = [f"NPS{count}" for count in (1, 2, 4) if nodes == count * sockets]
    if (nodes, sockets) == (1, 2):
        modes.append("NPS0")
    if nodes == len(machine.l3s) > sockets:
        modes.append("L3 as NUMA")
    return " or ".join(modes) or None
