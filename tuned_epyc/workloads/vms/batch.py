"""Places several VMs together. A second call with its result finds nothing to change."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tuned_epyc.errors import FitError
from tuned_epyc.machine.cpuset import CpuSet, union
from tuned_epyc.workloads.vms.model import Demand, GuestCell, Placement
from tuned_epyc.workloads.vms.placer import Placer, Room
from tuned_epyc.workloads.vms.shortfalls import far_devices


def place_in_best(rooms: Sequence[Room], demands: Sequence[Demand]) -> tuple[Room, list[Placement]]:
    """A later room counts only if the VMs need it to fit, or to be on fewer or nearer nodes."""
    results = []
    for room in rooms:
        try:
            results.append((room, _place(room, demands)))
        except FitError:
            if room is rooms[-1] and not results:
                raise
    return min(results, key=lambda result: _remoteness(demands, result[1]))


def _remoteness(demands: Sequence[Demand], placed: Sequence[Placement]) -> tuple[int, int]:
    nodes = (len(own.nodes) * (-1 if d.is_spread else 1) for d, own in zip(demands, placed))
    return sum(map(far_devices, demands, placed)), sum(nodes)


def _place(room: Room, demands: Sequence[Demand]) -> list[Placement]:
    """A VM that is soundly placed stays, unless it can do better or is in another's way."""
    try:
        placed = _largest_first(room, demands, keeps_places=True)
    except FitError:
        if not any(demand.pins for demand in demands):
            raise
        placed = _largest_first(room, demands, keeps_places=False)
    if far := sum(map(far_devices, demands, placed)):
        with contextlib.suppress(FitError):
            fresh = _largest_first(room, demands, keeps_places=False)
            placed = fresh if sum(map(far_devices, demands, fresh)) < far else placed
    realtime = (own.cores for demand, own in zip(demands, placed) if demand.is_realtime)
    busy = room.other_vcpus | union(realtime)
    return [_with_emulator_clear_of(busy, own, room.layout.housekeeping) for own in placed]


def _largest_first(room: Room, given: Sequence[Demand], *, keeps_places: bool) -> list[Placement]:
    placer, demands = Placer(room), [*given]
    order = sorted(range(len(demands)), key=lambda n: (-demands[n].vcpus, -demands[n].memory))
    placed = {n: kept for n in order if keeps_places and (kept := placer.keep(demands[n]))}
    awaited = Counter(node for n in order if n not in placed for node in demands[n].device_nodes)
    has_changed = True
    while has_changed:  # One that moves may leave room for another.
        has_changed = False
        for index in order:
            demand, before = demands[index], placed.get(index)
            if not before:
                awaited -= Counter(demand.device_nodes)
            placed[index] = placer.improve(demand, before, frozenset(awaited))
            demands[index] = _with_cells_of(placed[index], demand)
            has_changed |= before not in (None, placed[index]) or demands[index] is not demand
    return [placed[index] for index in range(len(demands))]


def _with_cells_of(placement: Placement, demand: Demand) -> Demand:
    """Once a VM is split, its cells are fixed."""
    if len(placement.cells) == len(demand.cells):
        return demand
    [whole] = demand.cells
    bank = whole.banks[0]
    cells = [GuestCell(c.vcpus, (bank._replace(amount=c.memory),)) for c in placement.cells]
    cells[0] = cells[0]._replace(device_nodes=whole.device_nodes)
    return replace(demand, cells=tuple(cells), may_split=False)


def _with_emulator_clear_of(busy: CpuSet, placement: Placement, housekeeping: CpuSet) -> Placement:
    """vCPUs may be on housekeeping too, where they could starve an emulator."""
    if placement.slice or not placement.emulator <= housekeeping:
        return placement
    emulator = placement.emulator - busy or housekeeping - busy or placement.emulator
    return replace(placement, emulator=emulator)
