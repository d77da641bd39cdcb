"""Divides the CPUs among housekeeping and the pools. What is placed stays placed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tuned_epyc.errors import FitError, WaitingError
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.plan import HOUSEKEEPING_ROLE, LEFTOVER_POOL, Allotment, pool_role
from tuned_epyc.policy.requests import Request, parse_without_roles

_LEFTOVER = pool_role(LEFTOVER_POOL)


class Division(NamedTuple):
    allotments: dict[str, Allotment]  # By role.
    misfits: dict[str, FitError]  # These roles keep what they had, if anything.


class _Share(NamedTuple):
    """A new or edited role keeps these CPUs, and lacks this many cores or L3s."""

    kept: CpuSet
    lacking: int


def divide(
    machine: Machine,
    requests: Mapping[str, Request | None],
    before: Mapping[str, Allotment],
    dormant: Mapping[str, Allotment],
) -> Division:
    """requests begins with housekeeping, which must fit. None asks to leave a role as it is.

    A pool that was removed, and is back unchanged, gets its old CPUs if nothing else needs them.
    """
    revived, taken = {}, union(before[role].cpus for role in requests if role in before)
    taken -= before[HOUSEKEEPING_ROLE].cpus if before else NO_CPUS
    for role, request in requests.items():
        old = None if role in before else dormant.get(role)
        if old and request and request.text == old.request and old.cpus.isdisjoint(taken):
            revived[role], taken = old, taken | old.cpus
    plain = _divide(machine, requests, before)
    with contextlib.suppress(FitError):
        again = _divide(machine, requests, {**before, **revived}) if revived else plain
        if again.allotments.keys() - {_LEFTOVER} >= plain.allotments.keys() - {_LEFTOVER} and (
            again.misfits.keys() - revived.keys() <= plain.misfits.keys()
        ):
            return again
    return plain


def _divide(
    machine: Machine, requests: Mapping[str, Request | None], before: Mapping[str, Allotment]
) -> Division:
    before = _with_returned_cpus(machine, before)
    staying = {
        role: before[role]._replace(request=request.text) if request else before[role]
        for role, request in requests.items()
        if role in before and not (request and _is_edited(machine, request, before[role]))
    }
    misfits = _lacking_devices(machine, {role: requests[role] for role in staying})
    while True:
        edited = {r: request for r, request in requests.items() if request and r not in staying}
        placed, refused = _place(machine, edited, before, {r: a.cpus for r, a in staying.items()})
        misfits.update(refused)
        # A refused edit keeps its old CPUs, which the others must then do without.
        if not (reverted := refused.keys() & before.keys()):
            break
        staying.update({role: before[role] for role in reverted})
    given = {role: Allotment(edited[role].text, placed[role], machine.cpus) for role in placed}
    given.update(staying)
    allotments = {role: given[role] for role in requests if role in given}
    known = machine.cpus | union(allotment.cpus for allotment in before.values())
    if leftover := known - union(allotment.cpus for allotment in allotments.values()):
        allotments[_LEFTOVER] = Allotment("", leftover, known)
    return Division(allotments, misfits)


def _is_edited(machine: Machine, request: Request, old: Allotment) -> bool:
    if old.request:
        return old.request != request.text
    # Format 1 has no requests. Placing one anew finds the same CPUs, unless some are offline.
    return old.considered <= machine.cpus


def _lacking_devices(
    machine: Machine, requests: Mapping[str, Request | None]
) -> dict[str, FitError]:
    misfits = {}
    for role, request in requests.items():
        try:
            if request and request.where.needs_devices:
                request.where.select(machine)
        except FitError as error:
            misfits[role] = error
    return misfits


def _with_returned_cpus(machine: Machine, before: Mapping[str, Allotment]) -> dict[str, Allotment]:
    """A CPU that was offline when a role was placed joins it, if it would have been part of it."""
    now = dict(before)
    taken = union(old.cpus for role, old in before.items() if role != _LEFTOVER)
    for role, old in before.items():
        if role != _LEFTOVER and (returned := machine.cpus - old.considered):
            joining = (_with_whole_units(machine, old) & returned) - taken
            now[role] = old._replace(cpus=old.cpus | joining, considered=old.considered | returned)
            taken |= joining
    return now


def _with_whole_units(machine: Machine, old: Allotment) -> CpuSet:
    request = parse_without_roles(old.request or pack(old.cpus))
    if old.request and not request.is_counted:
        with contextlib.suppress(FitError):
            named, online = request.where.select(machine), old.cpus & machine.cpus
            # Indexes shift as CPUs come and go, so the selector may mean other CPUs by now.
            if online and online <= named:
                return named
    return union(unit for unit in request.units(machine) if unit & old.cpus)


def _place(
    machine: Machine,
    edited: Mapping[str, Request],
    before: Mapping[str, Allotment],
    staying: Mapping[str, CpuSet],
) -> tuple[dict[str, CpuSet], dict[str, FitError]]:
    """Every role first gives up what it no longer asks for. Then each takes what it lacks."""
    named, unselectable = {}, {}
    for role, request in edited.items():
        try:
            named[role] = request.where.select(machine)
        except FitError as error:
            if role == HOUSEKEEPING_ROLE:
                raise
            unselectable[role] = error
    housekeeping = named.pop(HOUSEKEEPING_ROLE, None) or staying[HOUSEKEEPING_ROLE]
    contested = housekeeping | union(cpus for r, cpus in named.items() if not edited[r].is_counted)
    owned = union(before[role].cpus for role in [*staying, *named] if role in before)
    shares = {role: _Share(NO_CPUS, edited[role].amount_in(machine, named[role])) for role in named}
    for role in named.keys() & before.keys():
        old, request = before[role], edited[role]
        if request.is_counted:
            usable = named[role] - ((owned | housekeeping) - old.cpus)
            try:
                shares[role] = _counted_share(machine, request, old, named[role], usable, contested)
            except FitError as error:
                return {}, {role: error}
        else:
            shares[role] = _Share((old.cpus & named[role]) - housekeeping, 0)
    holders = {**staying, **{role: share.kept for role, share in shares.items()}}
    _check_free(housekeeping, HOUSEKEEPING_ROLE, holders)
    holders[HOUSEKEEPING_ROLE] = housekeeping

    def attempt(roles: Iterable[str]) -> tuple[dict[str, CpuSet], dict[str, FitError]]:
        held, refused = dict(holders), dict(unselectable)
        for role in roles:
            try:
                held[role] |= _cpus_to_add(
                    machine, role, edited[role], named[role], shares[role], held
                )
            except FitError as error:
                refused[role] = error
        return {role: held[role] for role in edited if role not in refused}, refused

    def as_written(role: str) -> tuple[bool, bool, bool]:
        request = edited[role]
        # A spread pool breaks up every L3, so the packed ones choose first.
        return request.is_counted, request.is_spread or bool(request.per), role not in before

    def hardest_first(role: str) -> tuple[bool, bool, bool, int]:
        request = edited[role]
        is_anywhere = request.where.text == "all" and not request.per
        return request.is_counted, is_anywhere, request.unit == "core", -shares[role].lacking

    first = attempt(sorted(named, key=as_written))
    if not first[1]:
        return first
    # An early pool may have broken up the only L3 or node that a later one could use.
    second = attempt(sorted(named, key=hardest_first))
    return second if len(second[1]) < len(first[1]) else first


def _counted_share(
    machine: Machine,
    request: Request,
    old: Allotment,
    named: CpuSet,
    usable: CpuSet,
    contested: CpuSet,
) -> _Share:
    was, amount = (
        parse_without_roles(old.request) if old.request else None,
        request.amount_in(machine, named),
    )
    if request.is_spread != bool(was and was.is_spread):
        return _Share(NO_CPUS, amount)  # It asks for other CPUs in so many words.
    is_alike = was and (was.unit, was.per, was.where.text) == (
        request.unit,
        request.per,
        request.where.text,
    )
    if was and is_alike and was.is_counted and was.amount_in(machine, named) <= amount:
        # A share of the online cores may be fewer than the pool once got.
        had = max(
            was.amount_in(machine, named),
            sum(bool(c & old.cpus) for c in machine.cores) if was.percent else 0,
        )
        if had <= amount:
            return _Share(old.cpus, amount - had)  # With its offline CPUs.
    own = [unit for unit in request.units(machine) if unit & old.cpus and unit <= usable]
    is_short = len(own) < amount or request.per
    if is_alike and is_short and (offline := pack(old.cpus - machine.cpus)):
        raise WaitingError(f"its CPUs {offline} are offline; bring them back to shrink it", offline)
    kept, count = NO_CPUS, 0
    for scope in request.scopes(machine, named):
        here = [unit for unit in own if unit <= scope]
        uncontested = [unit for unit in here if unit.isdisjoint(contested)]
        count = min(amount, len(here))
        kept |= request.take(
            machine, union(uncontested if len(uncontested) >= count else here), count
        )
    return _Share(kept, amount - count)


def _cpus_to_add(
    machine: Machine,
    role: str,
    request: Request,
    named: CpuSet,
    share: _Share,
    holders: Mapping[str, CpuSet],
) -> CpuSet:
    housekeeping = holders[HOUSEKEEPING_ROLE]
    if not request.is_counted:
        if not (cpus := named - housekeeping):
            raise FitError(f"all its CPUs are housekeeping ({pack(housekeeping)}); name others")
        _check_free(cpus, role, holders)
        return cpus
    free = named - union(holders.values())
    if not share.kept:
        return request.fill(machine, named, free)
    try:
        if request.per:
            return request.fill(machine, named, free, share.kept)
        if request.is_spread:
            return request.take(machine, free, share.lacking, share.kept)
        return _take_nearby(machine, request, free, share)
    except FitError as error:
        raise FitError(f"it has CPUs {pack(share.kept)} and, to grow, {error}") from None


def _take_nearby(machine: Machine, request: Request, free: CpuSet, share: _Share) -> CpuSet:
    """A pool grows within its own L3s, then its nodes, then its sockets, as far as they go."""
    own = [domain for domain in machine.domains if domain.cpus & share.kept]
    scopes = (
        union(domain.cpus for domain in own),
        union(node.cpus for node in machine.nodes if node.cpus & share.kept),
        union(machine.packages[domain.package] for domain in own),
    )
    units = [unit for unit in request.units(machine) if unit <= free]
    if len(units) < share.lacking:
        return request.take(machine, free, share.lacking)  # It says how many are free.
    taken, lacking = NO_CPUS, share.lacking
    for scope in (*scopes, machine.cpus):
        near = (free & scope) - taken
        count = min(lacking, sum(unit <= near for unit in units))
        taken, lacking = taken | request.take(machine, near, count), lacking - count
    return taken


def _check_free(cpus: CpuSet, role: str, holders: Mapping[str, CpuSet]) -> None:
    for other, held in holders.items():
        if other != role and (shared := cpus & held):
            raise FitError(
                f"CPUs {pack(shared)} are already in {other.replace(':', ' ')}; name others, "
                "or see tuned-epyc repack"
            )
