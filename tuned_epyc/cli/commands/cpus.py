"""tuned-epyc cpus prints the CPUs that a selector or an amount names."""

from __future__ import annotations

from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import text
from tuned_epyc.machine.cpuset import mask, pack
from tuned_epyc.policy import requests


def main(arguments: Namespace) -> int:
    request = parse_flag("cpus", " ".join(arguments.selector), requests.parse)
    machine = inputs.machine_of(arguments, devices=request.where.needs_devices)
    names_profile = arguments.profile or arguments.set or arguments.variables
    needs_plan = request.where.uses("role") or request.is_counted or names_profile
    plan = inputs.plan_of(arguments, machine) if needs_plan else None
    chosen = inputs.select(request, machine, plan)
    if arguments.json:
        text.print_json({"cpus": chosen, "count": len(chosen), "mask": mask(chosen)})
    else:
        print(mask(chosen) if arguments.mask else pack(chosen))
    return 0
