"""tuned-epyc plan and status: the same findings, before an apply and after it."""

from __future__ import annotations

import os
from argparse import Namespace

from tuned_epyc.cli import output, picture, planning, report, subject
from tuned_epyc.errors import HostError, InactiveError
from tuned_epyc.host import journal, tuner
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host


def plan(arguments: Namespace) -> int:
    machine = subject.machine_of(arguments)
    planned = planning.make_plan(arguments, arguments.profile, machine)
    if arguments.machine:
        findings = [Finding(setting, State.UNREADABLE, "") for setting in planned.settings]
        dropped = []
    else:
        findings = tuner.check(Host(), planned.settings)
        active, keys = subject.active_plan(), {setting.key for setting in planned.settings}
        dropped = [s.label for s in (active.settings if active else ()) if s.key not in keys]
    if arguments.json:
        output.print_json({**report.document(planned, findings), "restored": dropped})
    else:
        print(
            picture.draw(machine, planned.layout.roles if planned.layout.pools else {}), end="\n\n"
        )
        report.print_changes(planned, findings, dropped, each=arguments.all)
    return 1 if planned.problems else 0


def status(arguments: Namespace) -> int:
    host, active = Host(), subject.active_plan()
    if not active:
        if host.exists(journal.JOURNAL):
            raise HostError("an apply or a rollback did not finish; run tuned-epyc restore")
        raise InactiveError
    findings = tuner.check(host, active.settings)
    # What root cannot read, verify cannot either.
    excused = State.UNREADABLE if os.geteuid() else None
    failing = [f for f in findings if not f.passes and f.state is not excused]
    if arguments.json:
        output.print_json(
            {**report.document(active, findings), "ok": not failing and not active.problems}
        )
    else:
        report.print_states(active, findings, each=arguments.all)
    return 1 if failing or active.problems else 0
