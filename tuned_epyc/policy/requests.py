"""A request asks for the CPUs of a selector, or for an amount of them. Pools and --cpus use it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuned_epyc.errors import FitError, InputError, quote
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import selectors, values
from tuned_epyc.policy.selectors import Selector

_AMOUNT = re.compile(
    r"(?i)(?:(?P<count>[0-9]+) ?(?P<unit>core|l3)s?(?: per (?P<per>\S+))?|(?P<share>[0-9.]+ ?%))"
    r"(?P<spread> spread)?(?: in (?P<where>.+?))?(?P<late_spread> spread)?"
)
_FORMS = "N cores, N l3, N% or N cores per l3|numa|package, then [spread] [in SELECTOR]"


class Request(NamedTuple):
    text: str
    where: Selector
    amount: int = 0
    unit: str = "core"
    percent: str = ""
    per: str = ""  # The amount counts in each l3, numa or package.
    is_spread: bool = False

    @property
    def is_counted(self) -> bool:
        """Otherwise it takes all that its selector names."""
        return bool(self.amount or self.percent)

    def units(self, machine: Machine) -> Sequence[CpuSet]:
        return [domain.cpus for domain in machine.domains] if self.unit == "l3" else machine.cores

    def amount_in(self, machine: Machine, named: CpuSet) -> int:
        if not self.percent:
            return self.amount
        cores = sum(not core.isdisjoint(named) for core in machine.cores)
        return max(1, values.share_of(self.percent, cores))

    def scopes(self, machine: Machine, cpus: CpuSet) -> list[CpuSet]:
        """Divides the CPUs into the parts that each give the amount."""
        parts = selectors.objects(machine, self.per) if self.per else [cpus]
        return [part & cpus for part in parts]

    def take(self, machine: Machine, free: CpuSet, count: int, held: CpuSet = NO_CPUS) -> CpuSet:
        from tuned_epyc.policy import allocation  # A plain selector need not pay for it.

        if not count:
            return NO_CPUS
        if self.is_spread:
            whole = self.unit == "l3"
            return union(allocation.take_spread(machine, free, count, held, whole_l3s=whole))
        take = allocation.take_l3s if self.unit == "l3" else allocation.take_cores
        return union(take(machine, free, count))

    def fill(self, machine: Machine, named: CpuSet, free: CpuSet, held: CpuSet = NO_CPUS) -> CpuSet:
        """Gives what the CPUs held lack of the amount. A part that others fill is passed over."""
        count, taken = self.amount_in(machine, named), set[int]()
        scopes = [scope for scope in self.scopes(machine, named) if scope & (free | held)]
        for scope in scopes or [named]:
            own = held & scope
            lacking = count - sum(unit <= own for unit in self.units(machine)) if own else count
            try:
                taken |= self.take(machine, free & scope, max(0, lacking), own)
            except FitError as error:
                raise (
                    error.about(f"the {self.per} of CPUs {pack(scope)}") if self.per else error
                ) from None
        return frozenset(taken)


def is_amount(text: str) -> bool:
    return bool(_AMOUNT.fullmatch(text))


def parse(text: str, parse_selector: Callable[[str], Selector] = selectors.parse) -> Request:
    text = values.clean(text)
    if not (match := _AMOUNT.fullmatch(text)):
        try:
            return Request(text, parse_selector(text))
        except InputError as error:
            if re.match(r"[0-9.]+ ?%?(?: [a-z]+\b(?![:=-])|%)", text, re.IGNORECASE):
                raise InputError(f"{quote(text)} is no amount; write {_FORMS}") from None
            raise InputError(f"{error}; an amount is written {_FORMS}") from None
    unit, per = (match["unit"] or "core").lower(), (match["per"] or "").lower()
    kinds = ("numa", "package") if unit == "l3" else ("l3", "numa", "package")
    if per and selectors.KINDS.get(per) not in kinds:
        raise InputError(f"{quote('per ' + per)}: write per {' or per '.join(kinds)}")
    return Request(
        text,
        parse_selector(match["where"] or "all"),
        values.cpu_count(match["count"]) if match["count"] else 0,
        unit,
        values.percentage(match["share"]) if match["share"] else "",
        selectors.KINDS.get(per, ""),
        bool(match["spread"] or match["late_spread"]),
    )


def parse_without_roles(text: str) -> Request:
    return parse(text, selectors.parse_without_roles)
