"""tuned-epyc status compares the applied plan with the kernel."""

from __future__ import annotations

import os
from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.rendering import report, text
from tuned_epyc.errors import HostError, InactiveError
from tuned_epyc.host import journal, reconciler
from tuned_epyc.host.drivers.base import State
from tuned_epyc.host.system import Host


def main(arguments: Namespace) -> int:
    host, active = Host(), inputs.active_plan()
    if not active:
        if host.exists(journal.JOURNAL):
            raise HostError("an apply or a rollback did not finish; run tuned-epyc restore")
        raise InactiveError
    findings = reconciler.check(host, active.settings)
    # What root cannot read, verify cannot either.
    excused = State.UNREADABLE if os.geteuid() else None
    failing = [f for f in findings if not f.passes and f.state is not excused]
    if arguments.json:
        text.print_json(
            {**report.document(active, findings), "ok": not failing and not active.problems}
        )
    else:
        report.print_states(active, findings, each=arguments.all)
    return 1 if failing or active.problems else 0
