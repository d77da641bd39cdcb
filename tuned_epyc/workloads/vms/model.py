"""These types say what a VM needs, what it holds, and where it is put."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet

ORDINARY = 0  # This page size stands for memory without hugepages.
ORDINARY_UNIT = 2 << 20
LIBVIRT_SLICE = "machine.slice"

# Bytes, by node and page size.
Memory = Mapping[tuple[int, int], int]


class Bank(NamedTuple):
    """A guest cell's own memory is a bank, and so is each of its memory devices."""

    amount: int
    page_size: int | None  # With None the domain leaves it open.
    nodes: CpuSet = NO_CPUS  # The domain binds it to these host nodes.


class GuestCell(NamedTuple):
    """A domain without cells has one."""

    vcpus: tuple[int, ...]
    banks: tuple[Bank, ...]
    device_nodes: tuple[int, ...] = ()  # The guest sees devices of these host nodes in this cell.


@dataclass(frozen=True)
class Demand:
    name: str
    cells: tuple[GuestCell, ...]
    may_split: bool = True  # Its one cell may become several.
    unit: int = ORDINARY_UNIT  # New cells of ordinary memory get multiples of this.
    is_realtime: bool = False
    is_spread: bool = False  # It wants the most nodes and L3s, not the fewest.
    device_nodes: tuple[int, ...] = ()  # The host node of each device that is passed through.
    pins: tuple[int, ...] = ()  # The host CPU of each vCPU now, if each has exactly one.
    emulator: CpuSet = NO_CPUS
    home_slice: str = LIBVIRT_SLICE  # It runs below this top-level slice, unless it joins a pool's.

    @property
    def vcpus(self) -> int:
        return sum(len(cell.vcpus) for cell in self.cells)

    @property
    def banks(self) -> list[Bank]:
        return [bank for cell in self.cells for bank in cell.banks]

    @property
    def memory(self) -> int:
        return sum(bank.amount for bank in self.banks)


@dataclass(frozen=True)
class Claim:
    """A domain that libvirt has already takes all this."""

    name: str
    cpus: CpuSet = NO_CPUS  # Those of its vCPUs.
    helper_cpus: CpuSet = NO_CPUS  # Those of its emulator and I/O threads.
    banks: tuple[Bank, ...] = ()
    is_running: bool = False
    slice: str = LIBVIRT_SLICE


class Cell(NamedTuple):
    node: int
    vcpus: tuple[int, ...]
    cpus: tuple[int, ...]  # The host CPU of each of those vCPUs.
    memory: int


@dataclass(frozen=True)
class Placement:
    cells: tuple[Cell, ...]
    threads: int
    page_size: int  # It is for the banks that leave theirs open.
    emulator: CpuSet
    slice: str | None
    cores: CpuSet = NO_CPUS  # All that it takes, with idle siblings and the emulator's own core.
    pages: Memory = field(default_factory=dict)

    @property
    def cpus(self) -> list[int]:
        """Gives the host CPU of each vCPU."""
        return [cpu for _, cpu in sorted(p for c in self.cells for p in zip(c.vcpus, c.cpus))]

    @property
    def nodes(self) -> CpuSet:
        return frozenset(cell.node for cell in self.cells)

    @property
    def memory(self) -> int:
        return sum(cell.memory for cell in self.cells)
