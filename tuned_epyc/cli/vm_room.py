"""Works out which CPUs and memory `tuned-epyc vm` may give to VMs."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuned_epyc.cli import inputs
from tuned_epyc.errors import FitError, HostError, quote
from tuned_epyc.host import libvirt
from tuned_epyc.host.system import Host
from tuned_epyc.machine import memory
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import planner
from tuned_epyc.policy.plan import Plan
from tuned_epyc.workloads.vms import reading, spare_memory
from tuned_epyc.workloads.vms.model import LIBVIRT_SLICE, ORDINARY, Claim, Demand, Memory
from tuned_epyc.workloads.vms.placer import Room


def rooms(
    arguments: Namespace,
    machine: Machine,
    plan: Plan | None,
    reserved: Memory,
    sizes: Sequence[int],
    demands: Sequence[Demand],
) -> list[Room]:
    """Gives the room for each way of reading --cpus, the best way first."""
    layout, claims = plan.layout if plan else planner.default_layout(machine), _claims(arguments)
    # A domain that is placed anew gives up what it had.
    names = {demand.name for demand in demands}
    own = [claim for claim in claims if arguments.into and claim.name in names]
    claims = [claim for claim in claims if claim not in own]
    unused = None
    if not arguments.machine and not arguments.profile and not any(c.is_running for c in own):
        unused = {(n, s): s * memory.pool_count(Host(), n, s, "free") for n, s in reserved}
    # Emulators share housekeeping, and a pin to every CPU is none.
    vcpus = union(c.cpus for c in claims if not c.cpus >= machine.cpus)
    helpers = union(c.helper_cpus for c in claims if not c.helper_cpus >= machine.cpus)
    spare = spare_memory.after_claims(machine, reserved, unused, claims)
    free = machine.cpus - vcpus - (helpers - layout.housekeeping)
    pooled = plan.pooled_slices if plan else {}
    usual = layout.unclaimed if layout.pools else machine.cpus - layout.housekeeping
    choices = [pooled.get(LIBVIRT_SLICE, usual)]
    if arguments.cpus:
        if pooled and inputs.request_of(arguments).where.select(machine, layout.roles) & choices[0]:
            usual = choices[0]
        nodes = (machine.node_by_id[node] for demand in demands for node in demand.device_nodes)
        beside_devices = union(node.cpus for node in nodes)
        choices = [*_choices(arguments, machine, plan, usual, free, beside_devices)]
    return [
        Room(machine, layout, cpus & free, spare, sizes or [ORDINARY], vcpus, pooled)
        for cpus in dict.fromkeys(choices)
    ]


def default_page(arguments: Namespace) -> int:
    return 0 if arguments.machine else memory.default_page_size(Host())


def _choices(
    arguments: Namespace,
    machine: Machine,
    plan: Plan | None,
    usual: CpuSet,
    free: CpuSet,
    beside_devices: CpuSet,
) -> Iterator[CpuSet]:
    request = inputs.request_of(arguments)
    names_role = request.where.uses("role")
    if request.is_counted:
        among = free if names_role else free & usual
        if beside_devices:
            with contextlib.suppress(FitError):
                yield inputs.select(request, machine, plan, among=among & beside_devices)
        yield inputs.select(request, machine, plan, among=among)
        return
    cpus = inputs.select(request, machine, plan)
    if cpus & usual and not names_role:
        yield cpus & usual
    if names_role or not request.where.needs_devices:
        yield cpus
    elif not cpus & usual:  # A device only chooses among the usual CPUs.
        raise FitError(
            f"--cpus {quote(arguments.cpus)}: CPUs {pack(cpus)} are housekeeping or in other "
            "pools; name a pool, as in pool:vms"
        )


def _claims(arguments: Namespace) -> list[Claim]:
    """A domain that libvirt has, and that a file describes alike, counts once."""
    paths = inputs.xml_files("--avoid", arguments.avoid, may_be_empty=True)
    claims = [
        reading.claim_of(libvirt.read_domain(path), default_page(arguments)) for path in paths
    ]
    try:
        known = [] if arguments.machine or arguments.ignore_domains else libvirt.claims(Host())
    except PermissionError:
        advice = "use sudo, or --ignore-domains"
        raise HostError(f"only root can read libvirt's domains; {advice}") from None
    return [*{replace(claim, is_running=False): claim for claim in (*claims, *known)}.values()]
