"""tuned-epyc export prints the layout in another tool's terms."""

from __future__ import annotations

import os
from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.rendering import text
from tuned_epyc.errors import FitError
from tuned_epyc.machine.cpuset import union
from tuned_epyc.policy import hugepages, planner
from tuned_epyc.workloads import exports


def main(arguments: Namespace) -> int:
    machine = inputs.machine_of(arguments, devices=bool(arguments.cpus))
    plan = inputs.plan_of(arguments, machine, must_be_sound=True)
    layout = plan.layout if plan else planner.default_layout(machine)
    if arguments.cpus:
        work = inputs.chosen_cpus(arguments, machine, plan)
    elif layout.pools or arguments.tool in ("kubelet", "nova"):  # Those two need CPUs for the OS.
        work = machine.cpus - layout.housekeeping - union(layout.unused.values())
    else:
        work = machine.cpus
    if not work:
        raise FitError("housekeeping needs every CPU; name CPUs for work with --cpus")
    if arguments.tool == "slurm":
        name = "DEFAULT" if arguments.machine else os.uname().nodename.partition(".")[0]
        reserved = sum(hugepages.reserved(machine, plan if arguments.profile else None).values())
        memory = sum(node.memory or 0 for node in machine.nodes) - reserved
        result = exports.slurm(machine, work, name, memory)
    elif arguments.tool == "nova":
        result = exports.nova(work, layout.housekeeping)
    else:
        result = (exports.openmp if arguments.tool == "openmp" else exports.kubelet)(machine, work)
    if arguments.json:
        text.print_json({"tool": arguments.tool, "values": result.values})
    else:
        print(result.text)
    return 0
