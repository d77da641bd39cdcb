"""These types go into planning, or come out of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, NamedTuple, TypeVar

from tuned_epyc.errors import EpycError, FitError, HostError
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import POOLS_SLICE, Setting, Slice, is_own_slice, pool_slice

S = TypeVar("S", bound=Setting)
LEFTOVER_POOL = "isolated"
HOUSEKEEPING_ROLE = "housekeeping"


def pool_role(name: str) -> str:
    return f"pool:{name}"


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


class Problem(NamedTuple):
    """A problem is something that was asked for and is not in force. It fails verify."""

    section: str
    code: str
    message: str
    awaits: str = ""  # The device, selector or slice that it waits for.
    line: str = ""  # The one option that it concerns, if the rest of the section applies.

    @classmethod
    def of(cls, section: str, error: EpycError, line: str = "") -> Problem:
        return cls(section, error.code, str(error), error.awaits, line)

    def __str__(self) -> str:
        return f"[{self.section}] {self.message}"


@dataclass(frozen=True)
class Profile:
    """A profile as TuneD has loaded it."""

    name: str
    sections: tuple[Section, ...]  # Those of our plugins.
    untyped: tuple[Section, ...] = ()  # Those that name no plugin at all, which TuneD skips.
    stock: tuple[Section, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    refusal: str = ""  # Why tuned-adm would refuse it. TuneD's own start goes on regardless.
    notes: tuple[Remark, ...] = ()
    taken_over: tuple[Section, ...] = ()  # What [cpu] would set, if epyc_power did not.

    @property
    def plugins(self) -> frozenset[str]:
        return frozenset(section.plugin for section in self.sections)


@dataclass(frozen=True)
class Layout:
    isolation: str
    housekeeping: CpuSet
    pools: Mapping[str, CpuSet] = field(default_factory=dict)  # Their work runs on these CPUs.
    unused: Mapping[str, CpuSet] = field(default_factory=dict)  # Siblings, under threads=1.
    unbalanced: tuple[str, ...] = ()
    homes: Mapping[str, str] = field(default_factory=dict)  # A top-level slice owns these pools.

    @cached_property
    def pool_cpus(self) -> CpuSet:
        return union([*self.pools.values(), self.unused_cpus])

    @cached_property
    def unused_cpus(self) -> CpuSet:
        return union(self.unused.values())

    @cached_property
    def roles(self) -> Mapping[str, CpuSet]:
        pools = {pool_role(name): cpus for name, cpus in self.pools.items()}
        return {HOUSEKEEPING_ROLE: self.housekeeping, **pools}

    @cached_property
    def whole_roles(self) -> Mapping[str, CpuSet]:
        """Here a pool has its unused siblings too."""
        return {**self.roles, **{pool_role(name): self.owned_by(name) for name in self.unused}}

    @property
    def unclaimed(self) -> CpuSet:
        return self.pools.get(LEFTOVER_POOL, NO_CPUS)

    def owned_by(self, pool: str) -> CpuSet:
        return self.pools[pool] | self.unused.get(pool, NO_CPUS)

    def slice_of(self, pool: str) -> str:
        return self.homes.get(pool, pool_slice(pool))

    def is_closed(self, pool: str) -> bool:
        """Only the pool's slice can then reach its CPUs."""
        return self.isolation == "confine" or pool in self.unbalanced

    def slice_for(self, cpus: CpuSet) -> str | None:
        """Gives the slice that a process must join to use these CPUs, if any."""
        touched = [name for name in self.pools if cpus & self.owned_by(name)]
        closed = [name for name in touched if self.is_closed(name)]
        if not closed:
            return None
        if cpus <= self.pools[closed[0]]:
            return self.slice_of(closed[0])
        if self.isolation == "confine" and (shared := cpus & self.housekeeping):
            raise FitError(
                f"under confine, no process can use both pool CPUs and housekeeping "
                f"({pack(shared)}); choose CPUs of one or the other"
            )
        for name in (name for name in closed if name in (*self.unbalanced, *self.homes)):
            raise FitError(
                f"work in pool {name} can use only its CPUs {pack(self.pools[name])}; "
                "choose CPUs inside or outside that pool"
            )
        return POOLS_SLICE


class Allotment(NamedTuple):
    """One role was given these CPUs, online or not, for this request."""

    request: str  # Empty for the leftover pool, and in a plan of format 1.
    cpus: CpuSet
    considered: CpuSet  # Every CPU that has been online since. Any other may still join.
    is_listed: bool = True  # The profile still has its line.


@dataclass(frozen=True)
class Plan:
    profile: str
    layout: Layout
    settings: tuple[Setting, ...] = ()
    problems: tuple[Problem, ...] = ()
    notes: tuple[Remark, ...] = ()
    # The next plan needs the rest: what was last good, and the last layout that had pools.
    sections: tuple[Section, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    allotments: Mapping[str, Allotment] = field(default_factory=dict)  # By role.
    dormant: Mapping[str, Allotment] = field(default_factory=dict)  # Of pools that were removed.
    last_found: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Devices, by glob.

    def of(self, kind: type[S]) -> list[S]:
        """Callers ask for each workload, among thousands of settings."""
        if kind not in self._by_kind:
            self._by_kind[kind] = [own for own in self.settings if isinstance(own, kind)]
        return [*self._by_kind[kind]]

    @cached_property
    def _by_kind(self) -> dict[type, list[Any]]:
        return {}

    @cached_property
    def pooled_slices(self) -> Mapping[str, CpuSet]:
        """Gives the CPUs of each top-level slice that a units. line has put in a pool."""
        return {own.name: own.cpus for own in self.of(Slice) if not is_own_slice(own.name)}

    def slices_of(self, pool: str) -> list[str]:
        """Gives the pool's own slice, and the top-level slices that are in the pool."""
        pooled = (n for n, cpus in self.pooled_slices.items() if cpus == self.layout.pools[pool])
        return [*dict.fromkeys([self.layout.slice_of(pool), *pooled])]

    @cached_property
    def disturbed_by(self) -> Cause:
        return reduce(or_, {setting.disturbed_by for setting in self.settings}, Cause.NONE)

    @property
    def failures(self) -> list[Problem]:
        """These problems came from the host, not from the profile."""
        return [problem for problem in self.problems if problem.code == HostError.code]

    def with_failures(self, *failures: Problem) -> Plan:
        own = (problem for problem in self.problems if problem.code != HostError.code)
        return replace(self, problems=(*own, *failures))


NO_PLAN = Plan("", Layout("none", NO_CPUS))


@dataclass(frozen=True)
class Facts:
    """Planning must know these of a running host. The defaults suit a machine from a file."""

    has_slices: bool = True
    has_per_node_boot_pages: bool = True
    has_nohz_full: bool = True
    keeps_pins: bool = True
    has_partitions: bool = True
    has_remote_partitions: bool = True
    has_sound_servers: bool = False
    has_cache_balancing: bool = False  # And it can be set.
    deadline_servers: tuple[str, ...] = ("fair_server",)
    # The real name of each unit, by its name or alias. A machine from a file has None.
    units: Mapping[str, str] | None = None
    manager_cpus: CpuSet = NO_CPUS  # The CPUAffinity= of system.conf, if it has one.
    busy_slices: frozenset[str] = frozenset()  # Work runs in these, or is set up to.
    offline_cpus: CpuSet = NO_CPUS
    # By plugin: what its driver has found. It looks only if the profile has that plugin.
    surveys: Mapping[str, Any] = field(default_factory=dict)
    # By node: the bytes that are available, plus those that are in hugepages already.
    page_room: Mapping[int, int] = field(default_factory=dict)
    original_pages: Mapping[tuple[int, int], int] = field(default_factory=dict)  # By node and size.
    surplus_pages: Mapping[tuple[int, int], int] = field(default_factory=dict)
