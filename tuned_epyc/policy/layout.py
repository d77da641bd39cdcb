"""Divides the CPUs among housekeeping and the pools."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tuned_epyc.errors import FitError, InputError
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import allocation, selectors, values
from tuned_epyc.policy.selectors import Selector

_COUNTED = re.compile(r"(?i)([0-9]+) ?(core|l3)s?(?: in (.+))?")


class PoolRequest(NamedTuple):
    where: Selector
    amount: int = 0  # 0 takes all that the selector names.
    unit: str = ""


def parse_pool(text: str) -> PoolRequest:
    if match := _COUNTED.fullmatch(text):
        where = selectors.parse_without_roles(match[3] or "all")
        return PoolRequest(where, values.cpu_count(match[1]), match[2].lower())
    try:
        return PoolRequest(selectors.parse_without_roles(text))
    except InputError as error:
        raise InputError(f"{error}; a counted pool is written N cores|l3 [in SELECTOR]") from None


def place_pools(
    machine: Machine, housekeeping: CpuSet, requests: Mapping[str, PoolRequest]
) -> tuple[dict[str, CpuSet], dict[str, str]]:
    """The CPUs of each pool that fits, and the reason for each that does not."""

    def attempt(names: Iterable[str]) -> tuple[dict[str, CpuSet], dict[str, str]]:
        pools: dict[str, CpuSet] = {}
        refused = {}
        for name in names:
            try:
                pools[name] = _place(machine, housekeeping, pools, requests[name])
            except FitError as error:
                refused[name] = str(error)
        return {name: pools[name] for name in requests if name in pools}, refused

    def hardest_first(name: str) -> tuple[bool, bool, bool, int]:
        where, amount, unit = requests[name]
        return amount > 0, where.text == "all", unit == "core", -amount

    as_written = attempt(sorted(requests, key=lambda name: requests[name].amount > 0))
    if not as_written[1]:
        return as_written
    # An early pool may have broken up the only L3 or node that a later one could use.
    reordered = attempt(sorted(requests, key=hardest_first))
    return reordered if len(reordered[1]) < len(as_written[1]) else as_written


def _place(
    machine: Machine, housekeeping: CpuSet, pools: Mapping[str, CpuSet], request: PoolRequest
) -> CpuSet:
    cpus = request.where.select(machine) - housekeeping
    if request.amount:
        take = allocation.take_l3s if request.unit == "l3" else allocation.take_cores
        return union(take(machine, cpus - union(pools.values()), request.amount))
    if not cpus:
        raise FitError(f"all its CPUs are housekeeping ({pack(housekeeping)}); name others")
    for name, taken in pools.items():
        if cpus & taken:
            raise FitError(f"CPUs {pack(cpus & taken)} are already in pool {name}; name others")
    return cpus
