"""tuned-epyc repack places every pool afresh, as on a host that never had one."""

from __future__ import annotations

import subprocess
import sys
from argparse import Namespace
from dataclasses import replace

from tuned_epyc.cli import inputs, planning
from tuned_epyc.cli.rendering import text
from tuned_epyc.cli.rendering.impacts import print_impacts
from tuned_epyc.errors import HostError, ProblemsError
from tuned_epyc.host import facts, plans
from tuned_epyc.host.journal import locked
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import NO_CPUS, pack
from tuned_epyc.machine.source import read_machine
from tuned_epyc.observe.impact import Survey
from tuned_epyc.plugins import locate
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.planner import make_plan


def main(arguments: Namespace) -> int:
    host = inputs.host_for_root(arguments) if arguments.yes else Host()
    active, machine = inputs.required_plan(), read_machine(host)
    profile = planning.load(active.profile, machine)
    fresh = make_plan(
        profile,
        machine,
        facts.gather(host, machine, profile.plugins),
        replace(active, allotments={}, dormant={}),
    )
    # A pool that a fresh plan leaves out would lose its CPUs, and another section its effect.
    others = {section.name for section in profile.sections if section.plugin != "epyc_partition"}
    wrong_anyway = others & {problem.section for problem in active.problems}
    if problems := [problem for problem in fresh.problems if problem.section not in wrong_anyway]:
        raise ProblemsError(fresh.profile, problems)
    if offline := active.layout.pool_cpus - machine.cpus:
        print(f"tuned-epyc: CPUs {pack(offline)} are offline, and left out", file=sys.stderr)
    before, after = active.layout.roles, fresh.layout.roles
    moves = [
        (role, before.get(role, NO_CPUS), after.get(role, NO_CPUS))
        for role in {**before, **after}
        if before.get(role) != after.get(role) and fresh.layout.pools
    ]
    impacts = Survey(host, machine, active, fresh).impacts() if moves else []
    if arguments.json:
        listed = [{"role": role, "from": old, "to": new} for role, old, new in moves]
        text.print_json({"moves": listed, "impact": [impact._asdict() for impact in impacts]})
    elif moves:
        for role, old, new in moves:
            print(text.wrap(f"{pack(old) or 'none'} -> {pack(new) or 'none'}", f"{role}: "))
        print_impacts(impacts, each=arguments.all)
        if not arguments.yes:
            print("\nNothing has changed. To do it, run tuned-epyc repack --yes")
    else:
        print("A fresh layout would be the same.")
    if moves and arguments.yes:
        _apply(host, active, fresh)
    return 0


def _apply(host: Host, active: Plan, fresh: Plan) -> None:
    """TuneD applies it, since its boot loader plugin must write the new CPUs too."""
    _hand_over(host, fresh)
    try:
        sys.stdout.flush()
        subprocess.run(locate.command_to_apply_again(), stdout=sys.stderr, check=False)
    finally:
        if (now := plans.applied(host)) and now.layout == active.layout:
            _hand_over(host, active)
    if not now or now.layout != fresh.layout:
        raise HostError("TuneD has not applied the new layout; see tuned-epyc status")


def _hand_over(host: Host, source: Plan) -> None:
    with locked(host):
        if applied := plans.applied(host):
            plans.save_applied(host, replace(applied, allotments=source.allotments))
