"""Plans a profile as the daemon would, without applying it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.errors import InputError, quote
from tuned_epyc.host import reconciler
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Machine
from tuned_epyc.plugins import locate
from tuned_epyc.policy import planner, variables
from tuned_epyc.policy.plan import Facts, Plan


def make_plan(arguments: Namespace, profiles: Sequence[str], machine: Machine) -> Plan:
    locate.make_importable()
    from tuned_epyc.plugins import loader

    names, folders = [], list(arguments.profile_dir)
    for profile in profiles:
        path = Path(os.path.abspath(profile.removesuffix("/tuned.conf")))
        names.append(path.name if "/" in profile else profile)
        folders += [str(path.parent)] if "/" in profile else []
    if arguments.variables and not os.path.exists(arguments.variables):
        raise InputError(f"--variables {quote(arguments.variables)}: there is no such file")
    name = " ".join(names)
    cpuinfo = machine.processor.cpuinfo if arguments.machine else ""
    overrides = _overrides(arguments.set)
    sections = loader.load_sections(name, machine, folders, arguments.variables, overrides, cpuinfo)
    if not sections:
        raise InputError(
            f"{name} has no epyc sections; choose an epyc-* profile, or a child of one"
        )
    facts = Facts() if arguments.machine else reconciler.gather_facts(Host())
    plan = planner.make_plan(name, sections, machine, facts)
    if arguments.verb != "plan":
        for problem in plan.problems:
            print(f"tuned-epyc: left out of the plan: {problem}", file=sys.stderr)
    return plan


def _overrides(assignments: Sequence[str]) -> dict[str, str]:
    parse = partial(variables.assignment, if_malformed="write VAR=VALUE")
    return dict(parse_flag("--set", text, parse) for text in assignments)
