"""Reads the machine, the plan and the CPUs that a command's arguments name.

cpus and topology run often, so what only a plan needs is imported when there is one.
"""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.errors import (
    FitError,
    HostError,
    InactiveError,
    InputError,
    ProblemsError,
    quote,
    some,
)
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine

if TYPE_CHECKING:
    from tuned_epyc.host.system import Host
    from tuned_epyc.policy.plan import Plan
    from tuned_epyc.policy.requests import Request


def machine_of(arguments: Namespace, *, devices: bool = True) -> Machine:
    path = "/" if arguments.machine is None else arguments.machine
    return source.load(path, devices=devices or bool(arguments.profile))


def plan_of(arguments: Namespace, machine: Machine, *, must_be_sound: bool = False) -> Plan | None:
    """Gives the plan of --profile, else the active one. Another machine has no active plan."""
    plan = None
    if arguments.profile:
        from tuned_epyc.cli import planning

        is_path = "/" in arguments.profile and os.path.exists(arguments.profile)
        names = [arguments.profile] if is_path else arguments.profile.split()
        plan = planning.plan_of_arguments(arguments, names, machine)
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


def required_plan() -> Plan:
    if not (plan := active_plan()):
        raise InactiveError
    return plan


def pool_named(plan: Plan, name: str) -> str:
    if (pool := name.strip().removeprefix("pool:")) not in plan.layout.pools:
        raise InputError(
            f"--pool {quote(name)}: there is no such pool; there are {some(plan.layout.pools)}"
        )
    return pool


def select(
    request: Request,
    machine: Machine,
    plan: Plan | None,
    within: CpuSet | None = None,
    among: CpuSet | None = None,
) -> CpuSet:
    """An amount is a part of the CPUs within, and is taken from those among.

    By default these are the CPUs that no named pool has, unless its selector names a role.
    """
    names_role = request.where.uses("role")
    if names_role and not plan:
        raise InactiveError("run tuned-adm profile epyc-NAME or, only to look, add --profile")
    roles, whole_roles = (plan.layout.roles, plan.layout.whole_roles) if plan else (None, None)
    named = request.where.select(machine, roles, whole_roles)
    if not request.is_counted:
        return named
    named = named if within is None else named & within
    if among is None:
        among = plan.layout.unclaimed if plan and plan.layout.pools and not names_role else named
    spare, unused = named & among, plan.layout.unused_cpus if plan else NO_CPUS
    whole = union(core for core in machine.cores if core & spare and core <= spare | unused)
    try:
        return request.fill(machine, named | whole, whole) & spare
    except FitError as error:
        taken = f"; CPUs {pack(named - among)} are for other work" if named - among else ""
        raise FitError(f"{quote(request.text)}: {error}{taken}; ask for less") from None


def request_of(arguments: Namespace) -> Request:
    from tuned_epyc.policy import requests

    return parse_flag("--cpus", arguments.cpus, requests.parse)


def request_and_pool(arguments: Namespace, plan: Plan | None) -> tuple[Request, str | None]:
    """Reads --cpus, which names no pool, or else --pool."""
    from tuned_epyc.policy import requests

    if arguments.cpus:
        return request_of(arguments), None
    pool = pool_named(plan or required_plan(), arguments.pool)
    return requests.parse(f"pool:{pool}"), pool


def xml_files(flag: str, paths: Sequence[str], *, may_be_empty: bool = False) -> Iterator[str]:
    """A directory stands for its XML files."""
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        names = sorted(name for name in os.listdir(path) if name.lower().endswith(".xml"))
        if not names and not may_be_empty:
            raise InputError(f"{flag} {quote(path)}: this directory has no .xml file")
        yield from (os.path.join(path, name) for name in names)


def host_for_root(arguments: Namespace) -> Host:
    from tuned_epyc.host.system import Host

    if os.geteuid():
        raise HostError(f"{arguments.verb} needs root; use sudo")
    return Host()
