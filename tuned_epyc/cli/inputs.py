"""Reads the machine, the plan and the CPUs that a command's arguments name.

cpus and topology run often, so what only a plan needs is imported when there is one.
"""

from __future__ import annotations

import os
from argparse import Namespace
from typing import TYPE_CHECKING

from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.errors import HostError, InactiveError, InputError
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


def plan_of(arguments: Namespace, machine: Machine) -> Plan | None:
    """The plan of --profile, else the active one. Another machine has no active plan."""
    if arguments.profile:
        from tuned_epyc.cli import planning

        return planning.make_plan(arguments, arguments.profile.split(), machine)
    if arguments.set or arguments.variables:
        raise InputError("--set and --variables change a profile; name one with --profile")
    return None if arguments.machine else active_plan()


def active_plan() -> Plan | None:
    from tuned_epyc.host import applied
    from tuned_epyc.host.system import Host

    return applied.load(Host())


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
