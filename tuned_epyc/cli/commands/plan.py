"""tuned-epyc plan shows what a profile would change."""

from __future__ import annotations

from argparse import Namespace

from tuned_epyc.cli import inputs, planning
from tuned_epyc.cli.rendering import picture, report, text
from tuned_epyc.cli.rendering.impacts import print_impacts
from tuned_epyc.host import reconciler
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host
from tuned_epyc.observe.impact import Survey
from tuned_epyc.policy.plan import NO_PLAN


def main(arguments: Namespace) -> int:
    machine = inputs.machine_of(arguments)
    planned = planning.plan_of_arguments(arguments, arguments.profile, machine)
    findings = [Finding(setting, State.UNREADABLE, "") for setting in planned.settings]
    dropped, impacts = [], None
    if not arguments.machine:
        findings = reconciler.check(Host(), planned.settings)
        active, keys = inputs.active_plan() or NO_PLAN, {s.key for s in planned.settings}
        dropped = [setting.label for setting in active.settings if setting.key not in keys]
        impacts = Survey(Host(), machine, active, planned).impacts()
    if arguments.json:
        impact = None if impacts is None else [impact._asdict() for impact in impacts]
        text.print_json(
            {**report.document(planned, findings), "restored": dropped, "impact": impact}
        )
    else:
        roles = planned.layout.whole_roles if planned.layout.pools else {}
        print(picture.draw(machine, roles), end="\n\n")
        report.print_changes(planned, findings, dropped, each=arguments.all)
        if impacts is not None:
            print_impacts(impacts, each=arguments.all)
    return 1 if planned.problems else 0
