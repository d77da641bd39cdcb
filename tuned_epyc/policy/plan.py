"""What goes into planning, and what comes out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from tuned_epyc.errors import EpycError, FitError
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.settings import POOLS_SLICE, Setting, pool_slice

S = TypeVar("S", bound=Setting)
LEFTOVER_POOL = "isolated"


class Section(NamedTuple):
    """A section of a profile, with its variables expanded."""

    name: str
    plugin: str
    options: Mapping[str, str]


class Remark(NamedTuple):
    section: str
    message: str

    def __str__(self) -> str:
        return f"[{self.section}] {self.message}"


@dataclass(frozen=True)
class Layout:
    isolation: str
    housekeeping: CpuSet
    pools: Mapping[str, CpuSet] = field(default_factory=dict)

    @cached_property
    def pool_cpus(self) -> CpuSet:
        return union(self.pools.values())

    @cached_property
    def roles(self) -> Mapping[str, CpuSet]:
        pools = {f"pool:{name}": cpus for name, cpus in self.pools.items()}
        return {"housekeeping": self.housekeeping, **pools}

    def slice_for(self, cpus: CpuSet) -> str | None:
        """The slice that a process must join to use these CPUs, if any."""
        if self.isolation != "confine" or cpus <= self.housekeeping:
            return None
        if shared := cpus & self.housekeeping:
            raise FitError(
                f"under confine, no process can use both pool CPUs and housekeeping "
                f"({pack(shared)}); choose CPUs of one or the other"
            )
        own = (pool_slice(name) for name, pool in self.pools.items() if cpus <= pool)
        return next(own, POOLS_SLICE)


@dataclass(frozen=True)
class Plan:
    profile: str
    layout: Layout
    settings: tuple[Setting, ...]
    problems: tuple[Remark, ...]  # What was asked for and is not planned. They fail verify.
    notes: tuple[Remark, ...]

    def of(self, kind: type[S]) -> list[S]:
        return [setting for setting in self.settings if isinstance(setting, kind)]


@dataclass(frozen=True)
class Facts:
    """What planning needs to know of a running host. The defaults suit a machine from a file."""

    has_slices: bool = True
    has_per_node_boot_pages: bool = True
    has_nohz_full: bool = True
    available: Mapping[int, int] = field(default_factory=dict)  # Bytes, by node.
    original_pages: Mapping[tuple[int, int], int] = field(default_factory=dict)  # By node and size.
    surplus_pages: Mapping[tuple[int, int], int] = field(default_factory=dict)
    previous: Plan | None = None


class AlreadyReportedError(Exception):
    """Stops the planning that needs an option which was reported as wrong."""


@dataclass
class Draft:
    """A plan in the making. Each plugin's policy adds to it."""

    machine: Machine
    facts: Facts
    layout: Layout
    settings: list[Setting] = field(default_factory=list)
    problems: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    boot_section: str | None = None  # The section that asks for kernel arguments.
    boot_pages: dict[tuple[int, int], int] = field(default_factory=dict)  # By node and size.

    def problem(self, section: str, message: str) -> None:
        self.problems.append(Remark(section, message))

    def note(self, section: str, message: str) -> None:
        self.notes.append(Remark(section, message))

    def previous(self, kind: type[S]) -> list[S]:
        return self.facts.previous.of(kind) if self.facts.previous else []

    @contextmanager
    def skipping(self, section: str, what: str = "") -> Iterator[None]:
        """Turns an error into a problem, so that the rest is still planned."""
        try:
            yield
        except AlreadyReportedError:
            pass
        except EpycError as error:
            self.problem(section, f"{what}: {error}" if what else str(error))

    def finish(self, profile: str) -> Plan:
        problems, notes = tuple(dict.fromkeys(self.problems)), tuple(self.notes)
        return Plan(profile, self.layout, tuple(self.settings), problems, notes)
