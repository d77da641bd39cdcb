"""Binds one rank of a job to its share of the host."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from tuned_epyc.cli.starting.binding import memory_policy, pin
from tuned_epyc.errors import FitError
from tuned_epyc.host import job
from tuned_epyc.host.system import Host
from tuned_epyc.machine import pci, sysfs
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Device, Machine, RuntimeGpu
from tuned_epyc.workloads import launchers, ranks
from tuned_epyc.workloads.launchers import Environment, Position
from tuned_epyc.workloads.ranks import Rank


def prepare(arguments: Namespace, command: list[str], environment: dict[str, str]) -> list[str]:
    """Changes the environment, and gives the command with what must come before it."""
    host, position = Host(), launchers.position(environment)
    machine = pci.with_gpus_and_nics(sysfs.read_topology(host), host)
    parent = job.launcher(host, position.variable, environment[position.variable])
    allowed = job.cpus(host, position, parent, environment)
    cpus = _work_cpus(arguments, host, machine, allowed)
    usable = [] if arguments.no_gpus else job.usable_gpus(host, machine)
    visible = launchers.visible_gpus(usable, environment)
    nics = job.usable_nics(host, machine)
    if usable and _may_differ_by_rank(position, parent, environment):
        rank = _beside_given_gpu(machine, cpus, position, _devices(visible), nics, environment)
        shown = [gpu for gpu in visible if gpu.device in rank.gpus]
    else:
        placed = ranks.place(machine, cpus, position.ranks, _devices(visible), nics)
        rank, shown = placed[position.rank], _shown(placed, position, visible)

    pin(host, rank.cpus)
    if _has_torchruns_default(position, parent, environment):
        del environment["OMP_NUM_THREADS"]
    for name, default in launchers.default_variables(machine, rank).items():
        environment.setdefault(name, default)
    for name, value in launchers.gpu_variables(usable, shown).items():
        environment.pop(name, None)
        environment.update({} if value is None else {name: value})
    environment["EPYC_GPUS"] = ",".join(launchers.addresses(rank.gpus))
    environment["EPYC_NICS"] = ",".join(launchers.addresses(rank.nics))
    return [*memory_policy(machine, rank.cpus, arguments.memory), *command]


def _work_cpus(arguments: Namespace, host: Host, machine: Machine, allowed: CpuSet) -> CpuSet:
    allowed = job.with_inherited_mask_lifted(host, machine, allowed)
    if not arguments.cpus and not arguments.pool:
        return job.without_the_hosts_own(host, allowed)
    from tuned_epyc.cli import inputs  # Reading the whole plan is slow.
    from tuned_epyc.policy import requests

    request = requests.parse(arguments.cpus or f"pool:{arguments.pool}")
    named = inputs.select(request, machine, inputs.active_plan())
    if not (cpus := named & allowed):
        raise FitError(f"the job has CPUs {pack(allowed)}, and none of {pack(named)}; name others")
    return job.without_the_hosts_own(host, cpus)


def _devices(gpus: Sequence[RuntimeGpu]) -> list[Device]:
    by_address = {gpu.device.address: gpu.device for gpu in gpus}
    return [by_address[address] for address in sorted(by_address)]


def _may_differ_by_rank(position: Position, parent: job.Launcher, environment: Environment) -> bool:
    if position.variable == launchers.SLURM:
        return launchers.slurm_binds_gpus(environment)
    given = environment if parent.environment is None else parent.environment
    return any(given.get(name) != environment.get(name) for name in launchers.GPU_VARIABLES)


def _beside_given_gpu(
    machine: Machine,
    cpus: CpuSet,
    position: Position,
    own: list[Device],
    nics: list[Device],
    environment: Environment,
) -> Rank:
    """This rank cannot see the GPUs of the others, so the map must not depend on its own."""
    is_one_each = len(machine.gpus) == position.ranks
    placed = ranks.place(machine, cpus, position.ranks, machine.gpus if is_one_each else (), nics)
    if is_one_each:
        placed.sort(key=lambda rank: launchers.addresses(rank.gpus))
    # Slurm gives no GPU to two tasks. A script most likely gives rank n the nth.
    is_exclusive = is_one_each and launchers.slurm_gives_one_gpu_each(environment)
    matching = (r for r in placed if is_exclusive and [*r.gpus] == own)
    rank = next(matching, placed[position.rank])
    return rank._replace(gpus=tuple([gpu for gpu in rank.gpus if gpu in own] or own))


def _shown(
    placed: Sequence[Rank], position: Position, visible: Sequence[RuntimeGpu]
) -> list[RuntimeGpu]:
    """A program under torchrun takes device LOCAL_RANK, so it sees one GPU of each rank."""
    if position.variable == launchers.TORCHRUN and len(_devices(visible)) >= position.ranks:
        firsts = [next(gpu for gpu in visible if gpu.device in rank.gpus) for rank in placed]
        if len({gpu.file for gpu in firsts}) == len(firsts):
            return [*firsts, *(gpu for gpu in visible if gpu not in firsts)]
    return [gpu for gpu in visible if gpu.device in placed[position.rank].gpus]


def _has_torchruns_default(
    position: Position, parent: job.Launcher, environment: Environment
) -> bool:
    """torchrun sets one thread where the user has set nothing."""
    was_unset = parent.environment is not None and "OMP_NUM_THREADS" not in parent.environment
    is_torchrun = position.variable == launchers.TORCHRUN and "TORCHELASTIC_RUN_ID" in environment
    return is_torchrun and was_unset and environment.get("OMP_NUM_THREADS") == "1"
