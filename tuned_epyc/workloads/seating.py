"""Finds one rank's place in the map, given what its launcher has decided already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tuned_epyc.machine.cpuset import CpuSet, union
from tuned_epyc.machine.model import Device, Machine, RuntimeGpu
from tuned_epyc.workloads import launchers, ranks
from tuned_epyc.workloads.launchers import SLURM, TORCHRUN, Environment, Position
from tuned_epyc.workloads.ranks import Rank


class Job(NamedTuple):
    """This is what one rank knows of its job."""

    position: Position
    environment: Environment
    launcher_environment: Environment | None  # Only root may read that of Slurm's.
    cpus: CpuSet
    installed: Sequence[RuntimeGpu]  # All GPUs of the host.
    usable: Sequence[RuntimeGpu]  # This rank may open these.
    nics: Sequence[Device]


def seat(machine: Machine, job: Job) -> tuple[Rank, dict[str, str | None]]:
    """Gives the rank's share and the changes to its environment, where None removes a variable."""
    visible = launchers.visible_gpus(job.usable, job.environment)
    if job.usable and _may_differ_by_rank(job, visible):
        share = _beside_given_gpus(machine, job, _cards(visible))
        listed = [gpu for gpu in visible if gpu.device in share.gpus]
    else:
        placed = ranks.place(machine, job.cpus, job.position.ranks, _cards(visible), job.nics)
        share, listed = placed[job.position.rank], _gpus_to_list(machine, job, placed, visible)
    user_has = {*job.environment} - ({"OMP_NUM_THREADS"} if _has_torchruns_default(job) else set())
    defaults = launchers.default_variables(machine, share).items()
    return share, {
        **{name: value for name, value in defaults if name not in user_has},
        **launchers.gpu_variables(job.usable, listed),
        "EPYC_GPUS": ",".join(launchers.addresses(share.gpus)),
        "EPYC_NICS": ",".join(launchers.addresses(share.nics)),
    }


def _cards(gpus: Sequence[RuntimeGpu]) -> list[Device]:
    by_address = {gpu.device.address: gpu.device for gpu in gpus}
    return [by_address[address] for address in sorted(by_address)]


def _may_differ_by_rank(job: Job, visible: Sequence[RuntimeGpu]) -> bool:
    own, given = job.environment, job.launcher_environment
    if job.position.variable == SLURM:
        is_narrowed = own.get("SLURM_GPUS_ON_NODE", str(len(job.usable))) != str(len(visible))
        return launchers.slurm_binds_gpus(own) or is_narrowed
    return given is not None and any(given.get(n) != own.get(n) for n in launchers.GPU_VARIABLES)


def _beside_given_gpus(machine: Machine, job: Job, own: Sequence[Device]) -> Rank:
    """This rank cannot see the GPUs of the others, so all must choose the same rule here."""
    number, count = job.position.rank, job.position.ranks
    is_slurms = job.position.variable == SLURM and launchers.slurm_binds_gpus(job.environment)
    masks = [mask & job.cpus for mask in launchers.slurm_masks(job.environment)[:count]]
    each = job.environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if is_slurms and own and each.isdecimal() and int(each) * count == len(machine.gpus):
        # Slurm gives no GPU to two tasks, and each GPU brings its share of the cores.
        shares = ranks.place(machine, job.cpus, len(machine.gpus), machine.gpus, ())
        share = Rank(union(part.cpus for part in shares if part.gpus[0] in own), tuple(own))
    elif is_slurms and len(masks) == count and all(masks) and _share_no_core(machine, masks):
        share = Rank(masks[number], tuple(own))  # Slurm has chosen its GPUs to suit these CPUs.
    else:
        # A script most likely gives the first GPUs to the first ranks.
        order = [gpu.device for gpu in job.installed]
        placed = ranks.place(
            machine, job.cpus, count, machine.gpus if count >= len(machine.gpus) else (), ()
        )
        placed.sort(key=lambda part: [*map(order.index, part.gpus)])
        share = Rank(
            placed[number].cpus, tuple([gpu for gpu in placed[number].gpus if gpu in own] or own)
        )
    return next(ranks.with_nics(machine, [share], job.nics))


def _share_no_core(machine: Machine, masks: Sequence[CpuSet]) -> bool:
    return all(sum(not core.isdisjoint(mask) for mask in masks) <= 1 for core in machine.cores)


def _gpus_to_list(
    machine: Machine, job: Job, placed: Sequence[Rank], visible: Sequence[RuntimeGpu]
) -> list[RuntimeGpu]:
    """A program that is given LOCAL_RANK takes that device, so it sees one GPU of each rank."""
    by_rank: list[list[RuntimeGpu]] = [[] for _ in placed]
    # The ranks that share a card divide its partitions. Far cards come last.
    for card in sorted(_cards(visible), key=lambda card: not machine.local_cpus(card) & job.cpus):
        users = [number for number, share in enumerate(placed) if card in share.gpus]
        parts = [gpu for gpu in visible if gpu.device == card]
        for turn, number in enumerate(users):
            by_rank[number] += parts[turn % len(parts) :: len(users)]
    firsts = [own[0] for own in by_rank if own]
    if TORCHRUN in job.environment and len({gpu.file for gpu in firsts}) == len(placed):
        return [*firsts, *(gpu for gpu in visible if gpu not in firsts)]
    return by_rank[job.position.rank]


def _has_torchruns_default(job: Job) -> bool:
    """torchrun sets one thread where the user has set nothing."""
    own, given = job.environment, job.launcher_environment
    was_unset = given is not None and "OMP_NUM_THREADS" not in given
    return "TORCHELASTIC_RUN_ID" in own and was_unset and own.get("OMP_NUM_THREADS") == "1"
