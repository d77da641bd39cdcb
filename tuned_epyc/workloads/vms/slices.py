"""Chooses the systemd slice from which a VM can reach its cores."""

from __future__ import annotations

from collections.abc import Mapping

from tuned_epyc.errors import FitError
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.policy.plan import Layout
from tuned_epyc.policy.settings import POOLS_SLICE
from tuned_epyc.workloads.vms.model import Demand


def needed(
    demand: Demand, cores: CpuSet, layout: Layout, pooled_slices: Mapping[str, CpuSet]
) -> str | None:
    """Gives None if its own slice is in no pool and will do. Only then can it use housekeeping."""
    cpus, home = cores - layout.unused_cpus, demand.home_slice
    if home not in pooled_slices:
        return layout.slice_for(cpus)
    if cpus <= pooled_slices[home]:
        return home
    if outside := cpus - layout.pool_cpus:
        raise FitError(
            f"a units. line keeps {home} in a pool, so it cannot use housekeeping ({pack(outside)})"
        )
    holders = (layout.slice_of(pool) for pool, own in layout.pools.items() if cpus <= own)
    return layout.slice_for(cpus) or next(holders, POOLS_SLICE)
