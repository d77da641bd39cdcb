"""Reads the machine, the plan and the CPUs that a command's arguments name.

cpus and topology run often, so what only a plan needs is imported when there is one.
"""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.errors import HostError, InactiveError, InputError, ProblemsError
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.model import Machine

if TYPE_CHECKING:
    from tuned_epyc.host.system import Host
    from tuned_epyc.policy.plan import Plan
    from tuned_epyc.policy.selectors import Selector


def machine_of(arguments: Namespace, *, devices: bool = True) -> Machine:
    path = "/" if arguments.machine is None else arguments.machine
    return source.load(path, devices=devices or bool(arguments.profile))


def plan_of(arguments: Namespace, machine: Machine, *, must_be_sound: bool = False) -> Plan | None:
    """The plan of --profile, else the active one. Another machine has no active plan."""
    plan = None
    if arguments.profile:
        from tuned_epyc.cli import planning

        plan = planning.plan_of_arguments(arguments, arguments.profile.split(), machine)
    elif arguments.set or arguments.variables:
        raise InputError("--set and --variables change a profile; name one with --profile")
    elif not arguments.machine:
        plan = active_plan()
    if plan and plan.problems and must_be_sound:
        raise ProblemsError(plan.profile, plan.problems)
    for problem in plan.problems if plan and arguments.profile else ():
        print(f"tuned-epyc: left out of the plan: {problem}", file=sys.stderr)
    return plan


def active_plan() -> Plan | None:
    from tuned_epyc.host import plans
    from tuned_epyc.host.system import Host

    return plans.applied(Host())


def select(selector: Selector, machine: Machine, plan: Plan | None) -> CpuSet:
    if selector.uses("role") and not plan:
        raise InactiveError
    return selector.select(machine, plan.layout.roles if plan else None)


def chosen_cpus(arguments: Namespace, machine: Machine, plan: Plan | None) -> CpuSet:
    from tuned_epyc.policy import selectors

    return select(parse_flag("--cpus", arguments.cpus, selectors.parse), machine, plan)


def host_for_root(arguments: Namespace) -> Host:
    from tuned_epyc.host.system import Host

    if os.geteuid():
        raise HostError(f"{arguments.verb} needs root; use sudo")
    return Host()
