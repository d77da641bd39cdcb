"""epyc_partition: the layout, and what keeps other work off its pools."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tuned_epyc.errors import ConflictError, FitError, InputError, WaitingError, some
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.policy import selectors, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.layout import Request, divide, parse_request
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import HOUSEKEEPING_ROLE, LEFTOVER_POOL, Layout, pool_role
from tuned_epyc.policy.settings import (
    POOLS_SLICE,
    Confinement,
    CpuMask,
    KernelThreads,
    Slice,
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
    "isolation", values.one_of("none", "steer", "confine"), "none", "none, steer or confine"
)
POOL = Option(
    "pool.NAME",
    parse_request,
    "",
    "A selector, or N cores|l3 [in SELECTOR]",
    _check_pool_name,
    fails_alone=True,
)
MEMORY = Option(
    "memory.NAME", values.one_of("local", "bind"), "local", "bind ties a pool's memory to its nodes"
)
BOOT = Option("boot", values.switch, "off", "Plans kernel arguments; the epyc-boot profile sets it")
OPTIONS = (HOUSEKEEPING, ISOLATION, POOL, MEMORY, BOOT)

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
            _steer(draft, options.section)
            _make_slices(draft, options)


def _check_consistent(options: Options) -> None:
    if options[ISOLATION] == "none" and (options.members(POOL) or options.members(MEMORY)):
        raise ConflictError(
            "pools need isolation; set isolation to steer or confine, or remove their lines"
        )
    pools = [*options.members(POOL), LEFTOVER_POOL]
    for name in options.members(MEMORY):
        if name not in pools:
            raise ConflictError(f"memory.{name}: there is no such pool; there are {some(pools)}")


def _isolate_nothing(draft: Draft, options: Options) -> None:
    draft.layout = Layout("none", draft.select("housekeeping", options[HOUSEKEEPING]))
    if not options[HOUSEKEEPING].text.lower().startswith("auto-"):
        message = "housekeeping sets no CPU aside until isolation is steer or confine"
        draft.note(options.section, message)


def _divide(draft: Draft, options: Options) -> None:
    machine, section = draft.machine, options.section
    unlisted = _replaced_pools_in_use(draft, options)
    requests = {**_requests(draft, options), **dict.fromkeys(unlisted)}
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
        if options[ISOLATION] == "confine":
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
    """By role. A line that is wrong has None."""
    housekeeping = options[HOUSEKEEPING]
    requests: dict[str, Request | None] = {
        HOUSEKEEPING_ROLE: Request(housekeeping.text, housekeeping)
    }
    for name in options.members(POOL):
        try:
            requests[pool_role(name)] = options.get(POOL, name)
        except InputError as error:
            draft.problem(options.section, error, f"pool.{name}")
            requests.update({} if name == LEFTOVER_POOL else {pool_role(name): None})
    return requests


def _replaced_pools_in_use(draft: Draft, options: Options) -> list[str]:
    """A line that goes as another comes may be a slip in its name, so running work stays put."""
    before, listed = draft.previous.allotments, options.members(POOL)
    has_new_name = any(pool_role(name) not in before for name in listed)
    roles = []
    for name in draft.previous.layout.pools if draft.profile == draft.previous.profile else ():
        role, unit = pool_role(name), pool_slice(name)
        if name in (*listed, LEFTOVER_POOL) or role not in before:
            continue
        if unit in draft.facts.busy_slices and (has_new_name or not before[role].is_listed):
            message = (
                f"pool.{name} is gone from the profile, and keeps its CPUs while {unit} is in "
                "use; put the line back, or move its services and apply the profile again"
            )
            draft.problem(options.section, WaitingError(message, unit), f"pool.{name}")
            roles.append(role)
    return roles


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
        draft.layout = Layout("steer", layout.housekeeping, layout.pools)
        message = "slices and confine need systemd on cgroup v2, so only kernel work is steered"
        if layout.isolation == "confine" or options.members(POOL) or options.members(MEMORY):
            raise FitError(message)
        draft.note(section, message)
        return
    bound = {
        name: _memory_nodes(draft, name)
        for name in options.members(MEMORY)
        if name in layout.pools and options.get(MEMORY, name) == "bind"
    }
    # Older kernels change no cpuset whose children have nodes that it does not list.
    nodes = frozenset(node.id for node in draft.machine.nodes if node.has_memory and bound)
    draft.settings.append(Slice(section, "holds the pools", POOLS_SLICE, layout.pool_cpus, nodes))
    for name, cpus in layout.pools.items():
        reason = "the CPUs that no pool claims" if name == LEFTOVER_POOL else f"pool {name}"
        draft.settings.append(
            Slice(section, reason, pool_slice(name), cpus, bound.get(name, NO_CPUS))
        )
    # The services of a pool that has no CPUs yet must not get those of the other pools.
    for name in (name for name in options.members(POOL) if name not in layout.pools):
        if _POOL_NAME.fullmatch(name) and (leftover := layout.pools.get(LEFTOVER_POOL)):
            reason = f"pool {name} is not placed, so it shares isolated"
            draft.settings.append(Slice(section, reason, pool_slice(name), leftover, NO_CPUS))
    _note_manager_affinity(draft, section)
    if layout.isolation == "confine":
        label = "processes outside the pools"
        draft.settings.append(Confinement(section, "isolation=confine", label, layout.housekeeping))


def _note_manager_affinity(draft: Draft, section: str) -> None:
    """Under steer, the leftover pool alone may never be used. Verify tells if it is."""
    inherited, layout = draft.facts.manager_cpus, draft.layout
    if not inherited or (layout.isolation == "steer" and [*layout.pools] == [LEFTOVER_POOL]):
        return
    source = f"system.conf has CPUAffinity={pack(inherited)}"
    if not draft.facts.keeps_pins:
        message = "before Linux 6.2 a service that starts while a pool runs does not inherit it"
        draft.note(section, f"{source}, but {message}; give such services a CPUAffinity= line")
        return
    for name, cpus in layout.pools.items():
        if cpus & inherited and not cpus <= inherited:
            message = f"so services in pool {name} get only CPUs {pack(cpus & inherited)}"
            draft.note(section, f"{source}, {message}; take the pool's CPUs out of that line")


def _memory_nodes(draft: Draft, pool: str) -> CpuSet:
    """An offline CPU has no node, and the kernel moves the pages of a node that is left out."""
    cpus, machine = draft.layout.pools[pool], draft.machine
    if cpus <= machine.cpus:
        return machine.memory_nodes(cpus)
    earlier = (s for s in draft.previous.of(Slice) if s.name == pool_slice(pool) and s.cpus <= cpus)
    kept = union(old.nodes for old in earlier)
    return (kept | machine.memory_nodes(cpus)) if cpus & machine.cpus or not kept else kept
