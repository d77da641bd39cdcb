"""tuned-epyc plan shows what a profile would change."""

from __future__ import annotations

from argparse import Namespace

from tuned_epyc.cli import inputs, planning
from tuned_epyc.cli.rendering import picture, report, text
from tuned_epyc.host import reconciler
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host


def main(arguments: Namespace) -> int:
    machine = inputs.machine_of(arguments)
    planned = planning.make_plan(arguments, arguments.profile, machine)
    if arguments.machine:
        findings = [Finding(setting, State.UNREADABLE, "") for setting in planned.settings]
        dropped = []
    else:
        findings = reconciler.check(Host(), planned.settings)
        active, keys = inputs.active_plan(), {setting.key for setting in planned.settings}
        dropped = [s.label for s in (active.settings if active else ()) if s.key not in keys]
    if arguments.json:
        text.print_json({**report.document(planned, findings), "restored": dropped})
    else:
        print(
            picture.draw(machine, planned.layout.roles if planned.layout.pools else {}), end="\n\n"
        )
        report.print_changes(planned, findings, dropped, each=arguments.all)
    return 1 if planned.problems else 0
