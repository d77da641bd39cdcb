"""epyc_partition: the layout, and what keeps other work off its pools."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tuned_epyc.errors import FitError, InputError
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.policy import selectors, values
from tuned_epyc.policy.layout import PoolRequest, parse_pool, place_pools
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import LEFTOVER_POOL, Draft, Layout
from tuned_epyc.policy.settings import (
    POOLS_SLICE,
    Confinement,
    CpuMask,
    CpuSetting,
    KernelThreads,
    Slice,
    pool_slice,
)

HOUSEKEEPING = Option(
    "housekeeping", selectors.parse_without_roles, "auto-core", "The CPUs of the OS: a selector"
)
ISOLATION = Option(
    "isolation", values.one_of("none", "steer", "confine"), "none", "none, steer or confine"
)
POOL = Option("pool.NAME", parse_pool, "", "A selector, or N cores|l3 [in SELECTOR]")
MEMORY = Option(
    "memory.NAME", values.one_of("local", "bind"), "local", "bind ties a pool's memory to its nodes"
)
BOOT = Option("boot", values.switch, "off", "Plans kernel arguments; the epyc-boot profile sets it")
OPTIONS = (HOUSEKEEPING, ISOLATION, POOL, MEMORY, BOOT)

DEFAULT_IRQ_MASK = "/proc/irq/default_smp_affinity"
WORKQUEUE_MASK = "/sys/devices/virtual/workqueue/cpumask"

# A dash would nest one slice inside another.
_POOL_NAME = re.compile(r"[A-Za-z0-9_]{1,64}")


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    options, *others = sections
    for other in others:
        message = "only one partition section is allowed; keep just [epyc_partition]"
        draft.problem(other.section, message)
    with draft.skipping(options.section):
        draft.boot_section = options.section if options[BOOT] else None
    layout = None
    with draft.skipping(options.section):
        layout = draft.layout = _layout(draft, options)
    if not layout:
        _hold(draft, options)
    elif layout.pools:
        _steer(draft, options.section)
        with draft.skipping(options.section):
            _make_slices(draft, options)


def _hold(draft: Draft, options: Options) -> None:
    """A mistake must not open the pools that work is running in."""
    with draft.skipping(options.section):
        if options[ISOLATION] == "none":
            return
    if (previous := draft.facts.previous) and previous.layout.pools:
        draft.layout = previous.layout
        draft.settings += previous.of(CpuSetting)
        draft.note(options.section, "the earlier layout stays until this section is mended")


def _layout(draft: Draft, options: Options) -> Layout:
    machine, section = draft.machine, options.section
    housekeeping = options.select("housekeeping", options[HOUSEKEEPING])
    isolation = options[ISOLATION]
    requests = _requests(draft, options)
    if isolation == "none":
        if requests or options.members(MEMORY):
            draft.problem(section, "pools need isolation; set isolation to steer or confine")
        elif not options[HOUSEKEEPING].text.lower().startswith("auto-"):
            draft.note(
                section, "housekeeping sets no CPU aside until isolation is steer or confine"
            )
        return Layout("none", housekeeping)
    pools, refused = place_pools(machine, housekeeping, requests)
    for name, reason in refused.items():
        draft.problem(section, f"pool.{name}: {reason}")
    if leftover := machine.cpus - housekeeping - union(pools.values()):
        pools[LEFTOVER_POOL] = leftover
    if not pools:
        report = draft.problem if isolation == "confine" else draft.note
        report(section, f"nothing is isolated: housekeeping needs every CPU ({pack(housekeeping)})")
        return Layout("none", housekeeping)
    roles = [housekeeping, *pools.values()]
    if split := [core for core in machine.cores if not any(core <= role for role in roles)]:
        draft.note(section, f"the layout splits the cores of CPUs {pack(union(split))}")
    return Layout(isolation, housekeeping, pools)


def _requests(draft: Draft, options: Options) -> dict[str, PoolRequest]:
    requests = {}
    for name in options.members(POOL):
        with draft.skipping(options.section, f"pool.{name}"):
            if name == LEFTOVER_POOL:
                raise InputError("this name is kept for what no pool claims; choose another")
            if not _POOL_NAME.fullmatch(name):
                raise InputError("a pool's name has up to 64 letters, digits and underscores")
            if request := options.get(POOL, name):
                requests[name] = request
    return requests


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
    bound = _bound_nodes(draft, options)
    # Older kernels change no cpuset whose children have nodes that it does not list.
    nodes = frozenset(node.id for node in draft.machine.nodes if node.has_memory and bound)
    draft.settings.append(Slice(section, "holds the pools", POOLS_SLICE, layout.pool_cpus, nodes))
    for name, cpus in layout.pools.items():
        request = None if name == LEFTOVER_POOL else options.get(POOL, name)
        reason = f"pool {name}" if request else "the CPUs that no pool claims"
        draft.settings.append(
            Slice(section, reason, pool_slice(name), cpus, bound.get(name, NO_CPUS))
        )
    if layout.isolation == "confine":
        label = "processes outside the pools"
        draft.settings.append(Confinement(section, "isolation=confine", label, layout.housekeeping))


def _bound_nodes(draft: Draft, options: Options) -> dict[str, CpuSet]:
    bound = {}
    for name in options.members(MEMORY):
        with draft.skipping(options.section, f"memory.{name}"):
            if name not in draft.layout.pools:
                raise FitError(f"there is no such pool; there are {', '.join(draft.layout.pools)}")
            if options.get(MEMORY, name) == "bind":
                bound[name] = draft.machine.memory_nodes(draft.layout.pools[name])
    return bound
