"""What a processor's family and model, and the machine's shape, say about an EPYC."""

from __future__ import annotations

from typing import NamedTuple

from tuned_epyc.machine.model import Machine, Processor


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


def numa_mode(machine: Machine) -> str | None:
    """The firmware setting that gives this shape, where one does."""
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
