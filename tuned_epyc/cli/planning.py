"""Plans a profile as the daemon would, without applying it."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.errors import InputError, quote
from tuned_epyc.host import facts, plans
from tuned_epyc.host.system import Host
from tuned_epyc.machine.model import Machine
from tuned_epyc.plugins import locate
from tuned_epyc.policy import selectors, variables
from tuned_epyc.policy.plan import Facts, Plan, Profile
from tuned_epyc.policy.planner import make_plan


def plan_of_arguments(arguments: Namespace, profiles: Sequence[str], machine: Machine) -> Plan:
    """A machine from a file has no history, so it is planned afresh."""
    machine = selectors.as_its_host_sees_it(machine) if arguments.machine else machine
    names, folders = [], list(arguments.profile_dir)
    for name in profiles:
        path = Path(os.path.abspath(name.removesuffix("/tuned.conf")))
        is_path = "/" in name or name in (".", "..")
        names.append(path.name if is_path else name)
        folders += [str(path.parent)] if is_path else []
    if arguments.variables and not os.path.exists(arguments.variables):
        raise InputError(f"--variables {quote(arguments.variables)}: there is no such file")
    parse = partial(variables.assignment, if_malformed="write VAR=VALUE")
    profile = load(
        " ".join(names),
        machine,
        folders=folders,
        variables_file=arguments.variables,
        overrides=dict(parse_flag("--set", text, parse) for text in arguments.set),
        cpuinfo=machine.processor.cpuinfo if arguments.machine else "",
    )
    return (
        make_plan(profile, machine, Facts()) if arguments.machine else plan_here(profile, machine)
    )


def load(names: str, machine: Machine, **choices: Any) -> Profile:
    locate.make_importable()
    from tuned_epyc.plugins import loader

    profile = loader.load(names, machine, **choices)
    if not profile.sections:
        raise InputError(
            f"{names} has no epyc sections; choose an epyc-* profile, or a child of one"
        )
    return profile


def plan_here(profile: Profile, machine: Machine) -> Plan:
    host = Host()
    previous = plans.previous(host, profile.name, machine, partial(print, file=sys.stderr))
    return make_plan(profile, machine, facts.gather(host, machine, profile.plugins), previous)
