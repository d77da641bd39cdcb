"""tuned-epyc status gives the verdict of tuned-adm verify, and the reasons for it."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.rendering import report, text
from tuned_epyc.errors import HostError, InactiveError, InputError, quote, some
from tuned_epyc.host import journal, reconciler
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host
from tuned_epyc.machine.source import read_machine
from tuned_epyc.machine.sysfs import read_topology
from tuned_epyc.observe import verdict
from tuned_epyc.plugins import locate
from tuned_epyc.policy import planner
from tuned_epyc.policy.plan import NO_PLAN, Plan, Problem, Remark


def main(arguments: Namespace) -> int:
    if arguments.output and not arguments.prometheus:
        raise InputError("--output is for --prometheus; add that, or redirect the output")
    if (
        arguments.output
        and os.path.exists(arguments.output)
        and not os.path.isfile(arguments.output)
    ):
        raise InputError(
            f"--output {quote(arguments.output)} is no ordinary file; name a .prom file"
        )
    host = Host()
    if arguments.prometheus:
        _write_metrics(host, arguments.output)
        return 0
    if not (active := inputs.active_plan()):
        if arguments.json:
            text.print_json({**report.document(NO_PLAN, []), "profile": None, "ok": False})
        if host.exists(journal.JOURNAL):
            raise HostError("an apply or a rollback has not finished; tuned-epyc restore says why")
        raise InactiveError
    plan, findings, is_ok = _examine(host, active)
    shown = replace(plan, notes=(*plan.notes, *_repack_hint(host, plan)))
    if arguments.json:
        text.print_json({**report.document(shown, findings), "ok": is_ok})
    else:
        report.print_states(shown, findings, each=arguments.all)
    return 0 if is_ok else 1


def _write_metrics(host: Host, path: str | None) -> None:
    """A failure is a metric too, so that no old file stays to say that all is well."""
    from tuned_epyc.observe import metrics

    plan, findings, is_ok = NO_PLAN, list[Finding](), False
    with contextlib.suppress(HostError):
        if active := inputs.active_plan():
            plan, findings, is_ok = _examine(host, active)
    content = metrics.render(host, read_topology(host), plan, findings, is_ok=is_ok)
    if path:
        host.save(os.path.realpath(path), content)
    else:
        print(content, end="")


def _examine(host: Host, active: Plan) -> tuple[Plan, list[Finding], bool]:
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
    return replace(active, problems=tuple(problems)), findings, not failing and not problems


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
