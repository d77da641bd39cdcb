"""tuned-epyc plan shows what a profile would change."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from itertools import takewhile

from tuned_epyc.cli import inputs, planning
from tuned_epyc.cli.rendering import fleet, picture, report, text
from tuned_epyc.cli.rendering.impacts import print_impacts
from tuned_epyc.errors import InputError
from tuned_epyc.host import reconciler
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host
from tuned_epyc.machine import source
from tuned_epyc.observe.impact import Survey
from tuned_epyc.policy.plan import NO_PLAN, Plan
from tuned_epyc.policy.settings import Hugepages


def main(arguments: Namespace) -> int:
    given = arguments.machine or []
    if not arguments.profile:  # The profile has come after --machine PATH.
        count = 1 + len([*takewhile(source.is_machine, given[1:])])
        given, arguments.profile = given[:count], given[count:]
    if not arguments.profile:
        raise InputError("name a profile, as in tuned-epyc plan epyc-hpc")
    paths = [path for own in given for path in source.machines_in(own)]
    if len(paths) > 1 or paths != given:
        return _plan_fleet(arguments, paths)
    arguments.machine = paths[0] if paths else None
    return _plan_one(arguments)


def _plan_fleet(arguments: Namespace, paths: Sequence[str]) -> int:
    """A file that cannot be read is one row's problem. A wrong profile ends the command."""
    rows, documents = [], []
    for path in paths:
        document: dict[str, object]
        try:
            machine = source.load(path)
        except InputError as error:
            row, document = fleet.Row(path, problems=(str(error),)), {"error": str(error)}
        else:
            arguments.machine = path
            planned = planning.plan_of_arguments(arguments, arguments.profile, machine)
            row = fleet.Row.of(path, machine, planned)
            document = report.document(planned, _unread(planned)) if arguments.json else {}
        rows.append(row)
        documents.append({"machine": path, "ok": not row.problems, **document})
    if arguments.json:
        text.print_json({"machines": documents})
    else:
        print(fleet.draw(rows))
    return 1 if any(row.problems for row in rows) else 0


def _unread(plan: Plan) -> list[Finding]:
    return [Finding(setting, State.UNREADABLE, "") for setting in plan.settings]


def _plan_one(arguments: Namespace) -> int:
    machine = inputs.machine_of(arguments)
    planned = planning.plan_of_arguments(arguments, arguments.profile, machine)
    findings = _unread(planned)
    dropped, impacts = [], None
    if not arguments.machine:
        findings = reconciler.check(Host(), planned.settings)
        active, keys = inputs.active_plan() or NO_PLAN, {s.key for s in planned.settings}
        # Work may depend on the pages, so they must not be cut from a long list.
        settings = sorted(active.settings, key=lambda setting: not isinstance(setting, Hugepages))
        dropped = [setting.label for setting in settings if setting.key not in keys]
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
