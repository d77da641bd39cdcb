"""epyc_partition: the layout, and what keeps other work off its pools."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuned_epyc.errors import ConflictError, FitError, InputError, WaitingError, some
from tuned_epyc.machine.cpuset import NO_CPUS, pack, union
from tuned_epyc.policy import pool_slices, quiet, selectors, units, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.layout import divide
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import HOUSEKEEPING_ROLE, LEFTOVER_POOL, Layout, Plan, pool_role
from tuned_epyc.policy.requests import Request, is_amount, parse_without_roles
from tuned_epyc.policy.settings import (
    Confinement,
    CpuMask,
    Eviction,
    Inheritance,
    KernelThreads,
    Slice,
    Unwatched,
    is_own_slice,
    pool_slice,
)

# A dash would nest one slice inside another.
_POOL_NAME = re.compile(r"[A-Za-z0-9_]{1,64}")


def _check_pool_name(name: str) -> None:
    if name == LEFTOVER_POOL:
        raise InputError("this name is kept for what no pool claims; choose another")
    if not _POOL_NAME.fullmatch(name):
        raise InputError("a pool's name has up to 64 letters, digits and underscores")


HOUSEKEEPING = Option(
    "housekeeping", selectors.parse_without_roles, "auto-core", "The CPUs of the OS: a selector"
)
ISOLATION = Option(
    "isolation",
    values.one_of("none", "steer", "evict", "confine"),
    "none",
    "none, steer, evict or confine",
)
POOL = Option(
    "pool.NAME",
    parse_without_roles,
    "",
    "A selector, or AMOUNT [spread] [in SELECTOR]",
    _check_pool_name,
    fails_alone=True,
)
THREADS = Option(
    "threads.NAME", values.one_of("all", "1"), "all", "1 uses one thread of each of its cores"
)
BOOT = Option("boot", values.switch, "off", "Plans kernel arguments; the epyc-boot profile sets it")
_SLICE_OPTIONS: tuple[Option[Any], ...] = (
    POOL,
    units.UNITS,
    pool_slices.MEMORY,
    pool_slices.BALANCE,
)
_POOL_OPTIONS: tuple[Option[Any], ...] = (*_SLICE_OPTIONS, THREADS, quiet.QUIET)
OPTIONS: tuple[Option[Any], ...] = (HOUSEKEEPING, ISOLATION, *_POOL_OPTIONS, BOOT)

_MOST_DORMANT = 64

DEFAULT_IRQ_MASK = "/proc/irq/default_smp_affinity"
WORKQUEUE_MASK = "/sys/devices/virtual/workqueue/cpumask"


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    [options] = sections
    with draft.reporting(options.section):
        _check_consistent(options)
        draft.boot_section = options.section if options[BOOT] else None
        if options[ISOLATION] == "none":
            _isolate_nothing(draft, options)
        else:
            _divide(draft, options)
        if draft.layout.pools:
            _leave_siblings_unused(draft, options)
            _steer(draft, options.section)
            quiet.plan(draft, options)
            _make_slices(draft, options)


def _check_consistent(options: Options) -> None:
    if options[ISOLATION] == "none" and any(map(options.members, _POOL_OPTIONS)):
        raise ConflictError(
            "pools need isolation; set isolation to steer, evict or confine, or remove their lines"
        )
    pools = [*options.members(POOL), LEFTOVER_POOL]
    for option in _POOL_OPTIONS:
        for name in (name for name in options.members(option) if name not in pools):
            message = f"there is no such pool; there are {some(pools)}"
            raise ConflictError(message).about(f"{option.stem}.{name}")
    units.check_consistent(options)


def _isolate_nothing(draft: Draft, options: Options) -> None:
    draft.layout = Layout("none", draft.select("housekeeping", options[HOUSEKEEPING]))
    if not options[HOUSEKEEPING].text.lower().startswith("auto-"):
        message = "housekeeping sets no CPU aside until isolation is steer, evict or confine"
        draft.note(options.section, message)


def _divide(draft: Draft, options: Options) -> None:
    machine, section = draft.machine, options.section
    unlisted = _replaced_pools_in_use(draft, options)
    requests = {**_requests(draft, options), **dict.fromkeys(unlisted)}
    for role in unlisted:
        _assume_earlier_lines(draft.previous, options, role.partition(":")[2])
    try:
        allotments, misfits = divide(machine, requests, draft.allotments, draft.dormant)
    except FitError as error:
        raise error.about("housekeeping") from None
    for role, misfit in misfits.items():
        line = role.replace(":", ".")
        draft.problem(section, misfit.about(line), line)
    allotments = {r: own._replace(is_listed=r not in unlisted) for r, own in allotments.items()}
    housekeeping, *others = (own.cpus for own in allotments.values())
    pools = dict(zip((role.partition(":")[2] for role in [*allotments][1:]), others))
    if not pools:
        draft.layout = Layout("none", housekeeping)
        message = f"nothing is isolated: housekeeping needs every CPU ({pack(housekeeping)})"
        if options[ISOLATION] != "steer":
            raise FitError(message)
        draft.note(section, message)
        return
    draft.layout = Layout(options[ISOLATION], housekeeping, pools)
    gone = {**draft.dormant, **draft.allotments}.items()
    dormant = [(role, own) for role, own in gone if role not in allotments and own.request]
    draft.allotments, draft.dormant = allotments, dict(dormant[-_MOST_DORMANT:])
    roles = draft.layout.roles.values()
    if split := [core for core in machine.cores if not any(core <= role for role in roles)]:
        draft.note(section, f"the layout splits the cores of CPUs {pack(union(split))}")


def _requests(draft: Draft, options: Options) -> dict[str, Request | None]:
    """Gives the request of each role, and None for a line that is wrong."""
    housekeeping = options[HOUSEKEEPING]
    requests: dict[str, Request | None] = {
        HOUSEKEEPING_ROLE: Request(housekeeping.text, housekeeping)
    }
    for name in options.members(POOL):
        try:
            requests[pool_role(name)] = _request_of(draft, options, name)
        except InputError as error:
            draft.problem(options.section, error, f"pool.{name}")
            requests.update({} if name == LEFTOVER_POOL else {pool_role(name): None})
    return requests


def _request_of(draft: Draft, options: Options, name: str) -> Request | None:
    """An edit from 8 cores to 16 more likely lacks a word than asks for CPU 16."""
    request, before = options.get(POOL, name), draft.allotments.get(pool_role(name))
    if request and request.text.isdecimal() and before and is_amount(before.request):
        number = request.text
        raise InputError(
            f"pool.{name}={number}: that is CPU {number} alone, where it had {before.request}; "
            f"write {number} cores, or {number}-{number} for that CPU"
        )
    return request


def _replaced_pools_in_use(draft: Draft, options: Options) -> list[str]:
    """Gives the busy pools whose line went as another came. That new name may be a typo."""
    before, listed = draft.previous.allotments, options.members(POOL)
    has_new_name = any(pool_role(name) not in before for name in listed)
    roles, members = [], units.earlier_members(draft.previous)
    for name in draft.previous.layout.pools if draft.profile == draft.previous.profile else ():
        role = pool_role(name)
        if name in (*listed, LEFTOVER_POOL) or role not in before:
            continue
        own = (pool_slice(name), *(unit for unit, pool in members.items() if pool == name))
        unit = next((unit for unit in own if unit in draft.facts.busy_slices), "")
        if unit and (has_new_name or not before[role].is_listed):
            message = (
                f"pool.{name} is gone from the profile, and keeps its CPUs while {unit} is in "
                "use; put the line back, or move its services and apply the profile again"
            )
            draft.problem(options.section, WaitingError(message, unit), f"pool.{name}")
            roles.append(role)
    return roles


def _assume_earlier_lines(previous: Plan, options: Options, name: str) -> None:
    """A pool that stays without its lines is run as before."""
    layout = previous.layout
    unit, cpus = layout.slice_of(name), layout.pools[name]
    is_bound = any(own.name == unit and own.nodes for own in previous.of(Slice))
    options.assume(THREADS, name, "1" if name in layout.unused else "all")
    options.assume(pool_slices.BALANCE, name, name not in layout.unbalanced)
    options.assume(pool_slices.MEMORY, name, "bind" if is_bound else "local")
    options.assume(quiet.QUIET, name, any(cpus <= own.cpus for own in previous.of(Unwatched)))


def _steer(draft: Draft, section: str) -> None:
    cpus, reason = draft.layout.housekeeping, "the kernel's movable work stays on housekeeping"
    draft.settings += [
        CpuMask(section, reason, "default IRQ affinity", cpus, DEFAULT_IRQ_MASK),
        CpuMask(section, reason, "unbound workqueues", cpus, WORKQUEUE_MASK),
        KernelThreads(section, reason, "kernel threads", cpus),
    ]


def _make_slices(draft: Draft, options: Options) -> None:
    layout, section = draft.layout, options.section
    if not draft.facts.has_slices:
        draft.layout = replace(layout, isolation="steer")
        message = "slices and confine need systemd on cgroup v2, so only kernel work is steered"
        if layout.isolation != "steer" or any(options.members(o) for o in _SLICE_OPTIONS):
            raise FitError(message)
        draft.note(section, message)
        return
    pool_slices.plan(draft, options, unplaced=_unplaced_pools(draft, options))
    _mind_manager_affinity(draft, section)
    label, reason = "processes outside the pools", f"isolation={layout.isolation}"
    if layout.isolation == "confine":
        homes = tuple(own.name for own in draft.of(Slice) if not is_own_slice(own.name))
        draft.settings.append(Confinement(section, reason, label, layout.housekeeping, homes))
    elif layout.isolation == "evict":
        draft.settings.append(Eviction(section, reason, f"unpinned {label}", layout.housekeeping))


def _unplaced_pools(draft: Draft, options: Options) -> list[str]:
    names = (name for name in options.members(POOL) if name not in draft.layout.pools)
    return [name for name in names if _POOL_NAME.fullmatch(name)]


def _mind_manager_affinity(draft: Draft, section: str) -> None:
    """Plans for a CPUAffinity= in system.conf, which narrows the services in a pool."""
    inherited, layout = draft.facts.manager_cpus, draft.layout
    # Under steer, the leftover pool alone may never be used. Verify tells if it is.
    is_unused = layout.isolation == "steer" and [*layout.pools] == [LEFTOVER_POOL]
    if not inherited or layout.isolation == "evict":
        return
    if not draft.facts.keeps_pins:
        reason = "this kernel drops it while a pool runs"
        draft.settings.append(
            Inheritance(section, reason, "CPUAffinity= of new services", inherited)
        )
        return
    source = f"system.conf has CPUAffinity={pack(inherited)}"
    for name, cpus in () if is_unused else layout.pools.items():
        if cpus & inherited and not cpus <= inherited:
            message = f"so services in pool {name} get only CPUs {pack(cpus & inherited)}"
            draft.note(section, f"{source}, {message}; take the pool's CPUs out of that line")


def _leave_siblings_unused(draft: Draft, options: Options) -> None:
    """A thread that is in use stays in use, whichever of its core is online."""
    layout, before = draft.layout, draft.previous.layout
    unused = {}
    for name in layout.pools:
        if options.get(THREADS, name) != "1":
            continue
        owned = layout.pools[name]
        cores = [core for core in draft.machine.cores if core & owned]
        spare = before.unused.get(name, NO_CPUS) & owned
        if foreign := union(cores) - owned:
            message = f"CPUs {pack(foreign)} share its cores; give pool.{name} whole cores"
            error = FitError(message).about(f"threads.{name}=1")
            draft.problem(options.section, error, f"threads.{name}")
            cores = []
        for threads in filter(None, ((core & owned) - spare for core in cores)):
            spare |= threads - {min(threads & before.pools.get(name, NO_CPUS) or threads)}
        if spare and spare != owned:
            unused[name] = spare
    pools = {name: cpus - unused.get(name, NO_CPUS) for name, cpus in layout.pools.items()}
    draft.layout = replace(layout, pools=pools, unused=unused)
