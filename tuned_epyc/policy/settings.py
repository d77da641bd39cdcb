"""The things that a plan can want of a host. host/ has one driver for each kind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.policy.values import format_size

POOLS_SLICE = "epyc.slice"


def pool_slice(name: str) -> str:
    return f"epyc-{name}.slice"


def is_pool_slice(unit: str) -> bool:
    return unit.startswith("epyc-")


@dataclass(frozen=True)
class Setting:
    """Fields are stored with the applied plan: str, int, bool, CpuSet or a tuple of str.

    Give a new field a default, so that the plan of an earlier release still loads.
    """

    plugin: ClassVar[str]  # A rollback keeps it if the next profile has this plugin.
    section: str
    reason: str

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def wanted(self) -> str:
        raise NotImplementedError

    @property
    def key(self) -> str:
        """What the journal knows it by. No two settings of a plan share one."""
        return self.label


@dataclass(frozen=True)
class Knob(Setting):
    """A number or a word in the first of these files that the kernel has."""

    plugin = "epyc_numa"
    name: str
    paths: tuple[str, ...]
    value: str
    foreign_bits: int  # They mean something else, and stay as they are.
    optional: bool  # A kernel without the file already behaves as wanted.

    @property
    def label(self) -> str:
        return self.name

    @property
    def wanted(self) -> str:
        return self.value

    def is_met_by(self, actual: str) -> bool:
        return own_part(actual, self.foreign_bits) == self.value


def own_part(value: str, foreign_bits: int) -> str:
    return str(int(value) & ~foreign_bits) if value.isdecimal() else value


@dataclass(frozen=True)
class Hugepages(Setting):
    plugin = "epyc_hugepages"
    node: int
    size: int
    count: int
    keep_free: int

    @property
    def label(self) -> str:
        return f"{format_size(self.size)} pages on node {self.node}"

    @property
    def wanted(self) -> str:
        return str(self.count)

    @property
    def key(self) -> str:
        return f"{self.node} {self.size}"


@dataclass(frozen=True)
class Route(Setting):
    plugin = "epyc_irq"
    device: str
    device_name: str
    vector: str
    irq: int
    name: str
    cpus: CpuSet
    allowed: CpuSet  # Those of its node, which it is spread over.
    fallback: CpuSet  # Those of every node, for when no vector is free there.
    spread: bool
    managed: bool = False
    # Its interrupt count when it was routed, if the kernel had not finished the move by then.
    pending_at: int = -1

    @property
    def label(self) -> str:
        return f"IRQ {self.irq} ({self.name})"

    @property
    def wanted(self) -> str:
        return "kernel-managed" if self.managed else pack(self.cpus)

    @property
    def key(self) -> str:
        return self.key_of(self.device, self.vector)

    @staticmethod
    def key_of(device: str, vector: str) -> str:
        return f"{device} {vector}"


@dataclass(frozen=True)
class SuspendedIrqbalance(Setting):
    plugin = "epyc_irq"

    @property
    def label(self) -> str:
        return "irqbalance"

    @property
    def wanted(self) -> str:
        return "suspended"


@dataclass(frozen=True)
class CpuSetting(Setting):
    plugin = "epyc_partition"
    name: str
    cpus: CpuSet

    @property
    def label(self) -> str:
        return self.name

    @property
    def wanted(self) -> str:
        return pack(self.cpus)


@dataclass(frozen=True)
class CpuMask(CpuSetting):
    """A hexadecimal mask in a kernel file."""

    path: str

    @property
    def key(self) -> str:
        return self.path


@dataclass(frozen=True)
class KernelThreads(CpuSetting):
    """Every kernel thread that can be moved runs within these CPUs."""


@dataclass(frozen=True)
class Slice(CpuSetting):
    """The systemd slice of this name has exactly these CPUs, and these nodes if any are given."""

    nodes: CpuSet

    @property
    def wanted(self) -> str:
        return pack(self.cpus) + (f", memory of nodes {pack(self.nodes)}" if self.nodes else "")


@dataclass(frozen=True)
class Confinement(CpuSetting):
    """Every process outside the pools runs within these CPUs."""


@dataclass(frozen=True)
class BootArguments(Setting):
    """The stock bootloader plugin writes them. Ours only checks the running kernel."""

    plugin = "epyc_partition"
    words: tuple[str, ...]

    @property
    def label(self) -> str:
        return "kernel arguments"

    @property
    def wanted(self) -> str:
        return " ".join(self.words)
