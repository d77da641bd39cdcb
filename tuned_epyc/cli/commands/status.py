"""tuned-epyc status gives the verdict of tuned-adm verify, and the reasons for it."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.rendering import report, text
from tuned_epyc.errors import HostError, InactiveError, some
from tuned_epyc.host import journal, reconciler
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host
from tuned_epyc.machine.source import read_machine
from tuned_epyc.observe import verdict
from tuned_epyc.plugins import locate
from tuned_epyc.policy import planner
from tuned_epyc.policy.plan import NO_PLAN, Plan, Problem, Remark


def main(arguments: Namespace) -> int:
    host, active = Host(), inputs.active_plan()
    if not active:
        if arguments.json:
            text.print_json({**report.document(NO_PLAN, []), "profile": None, "ok": False})
        if host.exists(journal.JOURNAL):
            raise HostError("an apply or a rollback has not finished; tuned-epyc restore says why")
        raise InactiveError
    # First, since the daemon handles the events that have arrived before it answers.
    said = verdict.ask(host, active.profile)
    active = inputs.active_plan() or active
    findings, problems = [], list(active.problems)
    try:
        findings = reconciler.check(host, active.settings)
    except HostError as error:
        problems += [] if active.failures else [Problem.of("journal", error)]
    # What root cannot read, verify cannot either.
    excused = State.UNREADABLE if os.geteuid() else None
    failing = [f for f in findings if not f.passes and f.state is not excused]
    problems += [
        Problem.of("tuned", HostError(why)) for why in _more_reasons(said, problems, failing)
    ]
    shown = replace(
        active, problems=tuple(problems), notes=(*active.notes, *_repack_hint(host, active))
    )
    is_ok = not failing and not problems
    if arguments.json:
        text.print_json({**report.document(shown, findings), "ok": is_ok})
    else:
        report.print_states(shown, findings, each=arguments.all)
    return 0 if is_ok else 1


def _more_reasons(
    said: verdict.Verdict, problems: Sequence[Problem], failing: Sequence[Finding]
) -> list[str]:
    if not said.is_running:
        locate.make_importable()
        stopped = "TuneD is not running, so nothing keeps the tuning up; run systemctl start tuned"
        return [stopped] if locate.runs_as_daemon() else []
    known = {*map(str, problems), *(f"[{f.setting.section}] {f}" for f in failing)}
    if said.passes or said.reasons or known:
        return [reason for reason in said.reasons if reason not in known]
    return ["tuned-adm verify fails; root can see why, here or in /var/log/tuned/tuned.log"]


def _repack_hint(host: Host, active: Plan) -> list[Remark]:
    roles = planner.moved_by_repack(active, read_machine(host)) if active.layout.pools else []
    message = f"a fresh layout would give other CPUs to {some(roles)}; see tuned-epyc repack"
    return [Remark("layout", message)] if roles else []
