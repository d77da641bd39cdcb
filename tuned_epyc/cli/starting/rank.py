"""Binds one rank of a job to its share of the host."""

from __future__ import annotations

from argparse import Namespace

from tuned_epyc.cli.starting.binding import memory_policy, pin
from tuned_epyc.errors import FitError
from tuned_epyc.host import job
from tuned_epyc.host.system import Host
from tuned_epyc.machine import gpus, pci, sysfs
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Machine
from tuned_epyc.workloads import launchers, seating


def prepare(arguments: Namespace, command: list[str], environment: dict[str, str]) -> list[str]:
    """Changes the environment, and gives the command with what must come before it."""
    host, position = Host(), launchers.position(environment)
    machine = pci.with_gpus_and_nics(sysfs.read_topology(host), host)
    parent = job.launcher(host, position.variable, environment[position.variable])
    cpus = _work_cpus(arguments, host, machine, job.cpus(host, position, parent, environment))
    installed = [] if arguments.no_gpus else gpus.in_runtime_order(machine, host)
    usable, nics = (
        [gpu for gpu in installed if job.may_use(host, gpu)],
        job.usable_nics(host, machine),
    )
    known = seating.Job(position, environment, parent.environment, cpus, installed, usable, nics)
    share, changes = seating.seat(machine, known)
    pin(host, share.cpus)
    for name, value in changes.items():
        environment.pop(name, None)
        environment.update({} if value is None else {name: value})
    return [*memory_policy(machine, share.cpus, arguments.memory), *command]


def _work_cpus(arguments: Namespace, host: Host, machine: Machine, allowed: CpuSet) -> CpuSet:
    allowed = job.with_inherited_mask_lifted(host, machine, allowed)
    if not arguments.cpus and not arguments.pool:
        return job.cpus_for_work(host, allowed)
    from tuned_epyc.cli import inputs  # Reading the whole plan is slow.

    plan = inputs.active_plan()
    request, _ = inputs.request_and_pool(arguments, plan)
    named = inputs.select(request, machine, plan, within=allowed)
    if not (cpus := named & allowed):
        raise FitError(f"the job has CPUs {pack(allowed)}, and none of {pack(named)}; name others")
    return job.cpus_for_work(host, cpus)
