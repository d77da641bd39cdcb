"""tuned-epyc export prints the layout in another tool's terms."""

from __future__ import annotations

import os
import sys
from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import text
from tuned_epyc.errors import FitError, InputError, some
from tuned_epyc.host import job
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.gpus import in_runtime_order
from tuned_epyc.machine.model import Machine, RuntimeGpu
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy import hugepages, planner, values
from tuned_epyc.policy.plan import LEFTOVER_POOL, Layout, Plan
from tuned_epyc.workloads import exports, launchers, ranks, slurm
from tuned_epyc.workloads.exports import Export

_ONLY_FOR = {
    "ranks": ("ranks",),
    "no_gpus": ("ranks", "slurm"),
    "socket": ("slurm", "gres"),
    "name": ("slurm", "gres"),
}


def main(arguments: Namespace) -> int:
    tool = arguments.tool
    for flag, tools in _ONLY_FOR.items():
        if getattr(arguments, flag) and tool not in tools:
            raise InputError(f"--{flag.replace('_', '-')} is for export {' and '.join(tools)}")
    machine = inputs.machine_of(arguments)
    plan = inputs.plan_of(arguments, machine, must_be_sound=True)
    layout = plan.layout if plan else planner.default_layout(machine)
    work = _work_cpus(arguments, machine, plan, layout)
    if tool in ("slurm", "gres"):
        result = _for_slurm(arguments, machine, plan, work)
    elif tool == "ranks":
        result = _rank_map(arguments, machine, work)
    elif tool == "nova":
        result = exports.nova(work, layout.housekeeping)
    else:
        result = (exports.openmp if tool == "openmp" else exports.kubelet)(machine, work)
    if tool in ("slurm", "kubelet", "nova") and arguments.cpus is None:
        advice = filter(None, [result.advice, _named_pools_advice(layout)])
        result = result._replace(advice="; ".join(advice))
    if arguments.json:
        text.print_json({"tool": tool, "values": result.values, "advice": result.advice or None})
    else:
        print(result.text)
        if result.advice:
            print(f"tuned-epyc: {result.advice}", file=sys.stderr)
    return 0


def _work_cpus(arguments: Namespace, machine: Machine, plan: Plan | None, layout: Layout) -> CpuSet:
    work = machine.cpus
    if layout.pools or arguments.tool in ("kubelet", "nova"):  # Those two need CPUs for the OS.
        work -= layout.housekeeping | layout.unused_cpus
    if arguments.cpus is not None:
        request = inputs.request_of(arguments)
        is_open = not layout.pools and not request.where.uses("role")
        work = inputs.select(request, machine, plan, among=work if is_open else None)
    if arguments.tool == "ranks" and layout.pools:
        lies_in_pools = arguments.cpus and work.isdisjoint(layout.housekeeping)
        if not (work := work & layout.unclaimed or (work if lies_in_pools else NO_CPUS)):
            raise FitError(
                "ranks never get housekeeping, and a named pool only if asked; add --cpus pool:NAME"
            )
    if not work:
        raise FitError("housekeeping needs every CPU; name other CPUs for work with --cpus")
    return work


def _named_pools_advice(layout: Layout) -> str:
    """A named pool may be the home of that very tool, so it is not left out unasked."""
    if LEFTOVER_POOL not in layout.pools or len(layout.pools) == 1:
        return ""
    named = some(pool for pool in layout.pools if pool != LEFTOVER_POOL)
    return f"these CPUs include named pools ({named}), unless you add --cpus pool:isolated"


def _gpus(arguments: Namespace, machine: Machine) -> list[RuntimeGpu]:
    if arguments.no_gpus:
        return []
    if not arguments.machine:
        return in_runtime_order(machine, Host())
    return in_runtime_order(
        machine, Tree(arguments.machine) if os.path.isdir(arguments.machine) else None
    )


def _for_slurm(arguments: Namespace, machine: Machine, plan: Plan | None, work: CpuSet) -> Export:
    name = None if arguments.machine else os.uname().nodename.partition(".")[0]
    if arguments.name is not None:
        name = parse_flag("--name", arguments.name, slurm.node_name)
    socket, gpus = arguments.socket or "package", _gpus(arguments, machine)
    if arguments.tool == "gres":
        is_guess = arguments.machine and not os.path.isdir(arguments.machine)
        advice = "an lstopo file may lack the numbers of the device files; check File= on the node"
        return slurm.gres(machine, work, gpus, name, socket)._replace(
            advice=advice if is_guess else ""
        )
    reserved = sum(hugepages.reserved(machine, plan if arguments.profile else None).values())
    memory = sum(node.memory or 0 for node in machine.nodes) - reserved
    hints = [] if name else ["NodeName=DEFAULT defines no node; give its name with --name"]
    # Slurm sets only whole cores aside, so a pool's unused siblings go with their cores.
    unused = plan.layout.unused_cpus if plan else NO_CPUS
    if siblings := unused & union(core for core in machine.cores if core & work):
        hints.append("these pools use one thread of each core, so give jobs --threads-per-core=1")
    line = slurm.node(machine, work | siblings, name or "DEFAULT", socket, memory, len(gpus))
    return line._replace(advice="; ".join(hints))


def _rank_map(arguments: Namespace, machine: Machine, work: CpuSet) -> Export:
    if not arguments.ranks:
        raise InputError("say how many ranks run on this host, such as --ranks 8")
    count = parse_flag("--ranks", arguments.ranks, values.cpu_count)
    nics = (
        ranks.fastest_nics(machine.devices)
        if arguments.machine
        else job.usable_nics(Host(), machine)
    )
    placed = ranks.place(machine, work, count, () if arguments.no_gpus else machine.gpus, nics)
    rows, entries = [("RANK", "CPUS", "NODES", "GPUS", "NICS")], []
    for number, rank in enumerate(placed):
        nodes = machine.memory_nodes(rank.cpus)
        gpus, cards = launchers.addresses(rank.gpus), launchers.addresses(rank.nics)
        entries.append(
            {"rank": number, "cpus": rank.cpus, "nodes": nodes, "gpus": gpus, "nics": cards}
        )
        names = (nic.rdma_name or [*nic.names, nic.address][0] for nic in rank.nics)
        rows.append(
            (
                str(number),
                pack(rank.cpus),
                pack(nodes),
                ",".join(f"gpu:{machine.gpus.index(gpu)}" for gpu in rank.gpus) or "-",
                ",".join(names) or "-",
            )
        )
    return Export({"ranks": entries}, text.table(rows))
