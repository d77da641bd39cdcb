"""A draft is a plan in the making. Each plugin's policy adds to it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tuned_epyc.errors import EpycError, FitError, InputError, WaitingError
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, parse
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import Allotment, Facts, Layout, Plan, Problem, Remark, S, Section
from tuned_epyc.policy.selectors import Selector
from tuned_epyc.policy.settings import Setting


@dataclass
class Draft:
    profile: str
    machine: Machine
    facts: Facts
    previous: Plan
    layout: Layout
    allotments: Mapping[str, Allotment]
    dormant: Mapping[str, Allotment]
    unedited: Collection[str]  # These sections have the options that they had.
    taken_over: Sequence[Section]  # The stock sections whose options are ours to set.
    last_found: dict[str, list[str]] = field(default_factory=dict)
    settings: list[Setting] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)
    boot_section: str | None = None  # The section that asks for kernel arguments.
    boot_pages: dict[tuple[int, int], int] = field(default_factory=dict)  # By node and size.

    def of(self, kind: type[S]) -> list[S]:
        return [setting for setting in self.settings if isinstance(setting, kind)]

    def problem(self, section: str, error: EpycError, line: str = "") -> None:
        self.problems.append(Problem.of(section, error, line))

    def note(self, section: str, message: str) -> None:
        self.notes.append(Remark(section, message))

    def select(self, option: str, selector: Selector, *, whole_cores: bool = False) -> CpuSet:
        try:
            whole = self.layout.whole_roles
            return selector.select(self.machine, whole if whole_cores else self.layout.roles, whole)
        except EpycError as error:
            raise error.about(option) from None

    def claims(
        self, sections: Sequence[Options], option: Option[Selector]
    ) -> Iterator[tuple[Options, CpuSet]]:
        """A CPU belongs to the first section that names it. A pool brings its unused siblings."""
        taken = NO_CPUS
        for options in sections:
            try:
                named = self._claimed(options, option)
            except EpycError as error:
                self.problem(options.section, error)
                continue
            if named <= taken:
                self.note(options.section, "earlier sections have all its CPUs, so it sets nothing")
            else:
                yield options, named - taken
            taken |= named

    def _claimed(self, options: Options, option: Option[Selector]) -> CpuSet:
        """Gives a section's CPUs. They stay the same while offline CPUs shift indexes like l3:1."""
        if not (selector := options.get(option)):
            raise InputError(f"it needs {option.name}, such as {option.name}=pool:NAME")
        key, online = f"cpus {options.section}", self.machine.cpus
        is_steady = (
            self.facts.offline_cpus
            and options.section in self.unedited
            and not selector.uses("role")
        )
        last = parse("".join(self.previous.last_found.get(key, ())))
        earlier = last if is_steady else NO_CPUS
        self.last_found[key] = [pack(earlier)]
        if earlier and earlier.isdisjoint(online):
            raise WaitingError(f"its CPUs {pack(earlier)} are offline", pack(earlier))
        if earlier - online:
            return earlier & online
        try:
            named = self.select(option.name, selector, whole_cores=True)
        except FitError as error:  # Its pool or its device has gone, maybe by mistake.
            if options.section not in self.unedited or not (named := last & online):
                raise
            self.problem(options.section, error)
        named = named if earlier <= named else earlier
        self.last_found[key] = [pack(named)]
        return named

    @contextmanager
    def reporting(self, section: str) -> Iterator[None]:
        """Turns an error into a problem, so that the rest is still planned."""
        try:
            yield
        except EpycError as error:
            self.problem(section, error)
