"""Plans the systemd slice of each pool, with its memory and its load balancing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tuned_epyc.errors import FitError, some
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, union
from tuned_epyc.policy import units, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import LEFTOVER_POOL, Layout
from tuned_epyc.policy.settings import POOLS_SLICE, PoolService, Slice, pool_slice

MEMORY = Option(
    "memory.NAME", values.one_of("local", "bind"), "local", "bind ties a pool's memory to its nodes"
)
BALANCE = Option("balance.NAME", values.switch, "on", "off stops load balancing in a pool")


def plan(draft: Draft, options: Options, unplaced: Sequence[str]) -> None:
    section, members = options.section, units.members(draft, options)
    top_slices = {
        pool: [unit for unit in members.get(pool, ()) if unit.endswith(".slice")]
        for pool in draft.layout.pools
    }
    unbalanced = [
        pool
        for pool in draft.layout.pools
        if not options.get(BALANCE, pool) and _can_stop_balancing(draft, section, pool)
    ]
    draft.layout = replace(draft.layout, unbalanced=tuple(unbalanced))
    _choose_homes(draft, section, top_slices)

    layout = draft.layout
    bound = {p: _memory_nodes(draft, p) for p in layout.pools if options.get(MEMORY, p) == "bind"}
    # Older kernels change no cpuset whose children have nodes that it does not list.
    all_nodes = frozenset(node.id for node in draft.machine.nodes if node.has_memory and bound)
    held = layout.pool_cpus - union(layout.pools[pool] for pool in layout.homes)
    draft.settings.append(
        Slice(section, "holds the pools", POOLS_SLICE, held or layout.housekeeping, all_nodes)
    )
    for pool, cpus in layout.pools.items():
        reason = "the CPUs that no pool claims" if pool == LEFTOVER_POOL else f"pool {pool}"
        draft.settings += [
            Slice(section, reason, unit, cpus, bound.get(pool, NO_CPUS), _partition(draft, pool))
            for unit in dict.fromkeys([layout.slice_of(pool), *top_slices[pool]])
        ]
    # The services of a pool that has no CPUs yet must not get those of the other pools.
    if LEFTOVER_POOL in layout.pools.keys() - {*layout.homes, *layout.unbalanced}:
        for pool in unplaced:
            reason, cpus = (
                f"pool {pool} is not placed, so it shares isolated",
                layout.pools[LEFTOVER_POOL],
            )
            draft.settings.append(Slice(section, reason, pool_slice(pool), cpus, NO_CPUS))
    planned = {own.name for own in draft.of(Slice)}
    for pool, names in members.items():
        draft.settings += [
            PoolService(
                section,
                f"units.{pool}",
                name,
                layout.pools.get(pool, NO_CPUS),
                pool,
                layout.slice_of(pool),
                drop_in_for=units.template_of(name) if units.template_of(name) in names else name,
                is_memory_bound=pool in bound,
            )
            for name in names
            if name.endswith(".service") and layout.slice_of(pool) in planned
        ]


def _can_stop_balancing(draft: Draft, section: str, pool: str) -> bool:
    facts = draft.facts
    if facts.has_remote_partitions or (
        facts.has_partitions and draft.layout.isolation == "confine"
    ):
        return True
    way_out = "use isolation=confine" if facts.has_partitions else "remove that line"
    message = f"it needs Linux 6.1 under confine, and Linux 6.8 otherwise; {way_out}"
    draft.problem(section, FitError(message).about(f"balance.{pool}=off"), f"balance.{pool}")
    return False


def _choose_homes(draft: Draft, section: str, top_slices: dict[str, list[str]]) -> None:
    """A cpuset partition gives its CPUs to one top-level slice alone, which then is the pool."""
    layout, homes, earlier = draft.layout, {}, units.earlier_members(draft.previous)
    for pool, names in top_slices.items():
        if names and layout.is_closed(pool) and draft.facts.has_partitions:
            homes[pool] = max(names, key=lambda name: earlier.get(name) == pool)
            if others := [name for name in names if name != homes[pool]]:
                message = (
                    f"the kernel gives this pool to one top-level slice, {homes[pool]}; "
                    f"put {some(others)} in another pool"
                )
                draft.problem(section, FitError(message).about(f"units.{pool}"))
            top_slices[pool] = []
    draft.layout = replace(layout, homes=homes)


def _partition(draft: Draft, pool: str) -> str:
    """Gives a pool its own load balancer where it can, since SCHED_DEADLINE needs that."""
    layout = draft.layout
    if pool in layout.unbalanced:
        return "isolated"
    is_apart = layout.is_closed(pool) and pool != _pool_left_to_parent(layout)
    return "root" if is_apart and draft.facts.has_partitions else "member"


def _pool_left_to_parent(layout: Layout) -> str | None:
    """Gives the pool that needs no partition, since it has the balancer of epyc.slice to itself.

    Nothing could start in epyc.slice without its CPUs. Slices that are no pool share the leftover
    pool's CPUs, so that one always stays. Unused siblings stay too, and would spoil the balancer
    of any other.
    """
    held = [pool for pool in layout.pools if pool not in (*layout.homes, *layout.unbalanced)]
    if LEFTOVER_POOL in held:
        return LEFTOVER_POOL
    return None if any(layout.unused.values()) else max(held, default=None)


def _memory_nodes(draft: Draft, pool: str) -> CpuSet:
    """An offline CPU has no node, and the kernel moves the pages of a node that is left out."""
    cpus, machine = draft.layout.pools[pool], draft.machine
    if cpus <= machine.cpus:
        return machine.memory_nodes(cpus)
    earlier = (
        s
        for s in draft.previous.of(Slice)
        if s.name == draft.layout.slice_of(pool) and s.cpus <= cpus
    )
    kept = union(old.nodes for old in earlier)
    return (kept | machine.memory_nodes(cpus)) if cpus & machine.cpus or not kept else kept
