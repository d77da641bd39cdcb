"""tuned-epyc cpus prints the CPUs that a selector names."""

from __future__ import annotations

from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.rendering import text
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy import selectors


def main(arguments: Namespace) -> int:
    selector = selectors.parse(" ".join(arguments.selector))
    machine = inputs.machine_of(arguments, devices=selector.uses("os", "pci"))
    needs_plan = selector.uses("role") or arguments.profile
    chosen = inputs.select(
        selector, machine, inputs.plan_of(arguments, machine) if needs_plan else None
    )
    if arguments.json:
        text.print_json({"cpus": chosen, "count": len(chosen)})
    else:
        print(pack(chosen))
    return 0
