"""Finds pools that hold no work, and work that cannot have the CPUs that it asks for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from tuned_epyc.errors import HostError, some
from tuned_epyc.host import affinity, cgroups, unit_names
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.observe import occupancy, usage
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.observe.measure.remedies import Cause, Remedies
from tuned_epyc.policy.plan import LEFTOVER_POOL
from tuned_epyc.policy.settings import Route, Slice

_NOTABLE_INTERRUPTS_A_SECOND = 100


def empty_pools(exam: Exam) -> Iterator[Advice]:
    """The leftover pool is spare room, unless it is the only one and others are kept out of it."""
    if not exam.plan or not exam.plan.of(Slice):
        return
    layout = exam.plan.layout
    pools = [name for name in layout.pools if name != LEFTOVER_POOL]
    pools = pools or [*layout.pools] * (layout.isolation != "steer")
    used = occupancy.busy_pools(exam.host, exam.plan) if pools else []
    interrupted = union(route.cpus for route in exam.plan.of(Route) if not route.managed)
    if empty := [n for n in pools if n not in used and layout.pools[n].isdisjoint(interrupted)]:
        yield Advice(
            "empty-pool",
            "CPUs are set aside for work that does not run on them",
            f"nothing runs in pool {some(empty)}",
            f"name its services in units.{empty[0]} and restart them, or remove the pool",
        )


def unit_pins(exam: Exam) -> Iterator[Advice]:
    systemd = Systemd(exam.host)
    if not exam.plan or not exam.plan.of(Slice) or not systemd.is_running:
        return
    slices = {own.name: own.cpus for own in exam.plan.of(Slice)}
    for unit in (name for name in unit_names.with_own_affinity(exam.host) if "@." not in name):
        with contextlib.suppress(HostError):  # Its file is broken.
            pin = systemd.affinity_of(unit)
            home = str(systemd.get(unit, "Slice", "Service"))
            outside = exam.host.cpus(f"{cgroups.folder_of(home)}/cpuset.cpus.effective")
            allowed = slices.get(home) or outside or affinity.unpinned(exam.host)
            if pin and pin.isdisjoint(allowed):
                yield Advice(
                    "unit-pin",
                    f"{unit} fails to start, or will at its next start",
                    f"it has CPUAffinity={pack(pin)}, but {home} has only CPUs {pack(allowed)}",
                    "remove that line, or name the service in the units. line of the pool that "
                    "has those CPUs",
                )


def containers(exam: Exam) -> Iterator[Advice]:
    if not (layout := exam.isolating_layout):
        return
    for workload in usage.workloads(exam.host):
        if workload.kind == "container" and (cut := occupancy.overruled(exam.host, workload)):
            pool = next((name for name, cpus in layout.pools.items() if cpus & cut[0]), "NAME")
            yield Advice(
                "container-cpus",
                f"the --cpuset-cpus of {workload} was overruled",
                f"it asked for CPUs {pack(cut[0])}, and runs on {pack(cut[1])}",
                f"start it with --cgroup-parent={layout.slice_of(pool)}, "
                f"or name its slice in units.{pool}",
            )


def device_interrupts(exam: Exam) -> Iterator[Advice]:
    if not exam.plan or not (layout := exam.isolating_layout):
        return
    for pool in layout.pools:
        cpus = layout.owned_by(pool)
        remedies, counts = Remedies(exam.host, exam.plan, pool), Counter[Cause]()
        for (row, cpu), count in exam.pool_interrupts.items():
            if (
                cpu in cpus
                and row.isdecimal()
                and (cause := remedies.of_irq(int(row))).is_avoidable
            ):
                counts[cause] += count
        # Under steer, the leftover pool is where all other work runs too.
        is_set_aside = (
            pool != LEFTOVER_POOL
            or layout.isolation != "steer"
            or cgroups.busy_pool_slices(exam.host)
        )
        if is_set_aside and sum(counts.values()) > _NOTABLE_INTERRUPTS_A_SECOND * exam.seconds:
            causes = [cause for cause, _ in counts.most_common()]
            names = some((cause.name for cause in causes), 3)
            yield Advice(
                "pool-interrupts",
                f"devices interrupt pool {pool}",
                f"{sum(counts.values())} times in {exam.seconds:g} s, by {names}",
                f"{causes[0].remedy}; tuned-epyc measure noise --pool {pool} shows more",
            )


CHECKS = (empty_pools, device_interrupts, unit_pins, containers)
