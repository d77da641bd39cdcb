"""Reads what Open MPI, MPICH, Slurm and torchrun tell a rank, and says what to tell its program."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine.cpuset import CpuSet, from_bytes
from tuned_epyc.machine.model import AMD, NVIDIA, Device, Machine, RuntimeGpu
from tuned_epyc.workloads import exports
from tuned_epyc.workloads.ranks import Rank

Environment = Mapping[str, str]

TORCHRUN, SLURM = "LOCAL_RANK", "SLURM_LOCALID"
# A launcher may run under those that come later here, and its ranks inherit their variables.
_SIZES = {
    TORCHRUN: "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALRANKID": "MPI_LOCALNRANKS",
    "PALS_LOCAL_RANKID": "PALS_LOCAL_SIZE",
    SLURM: "SLURM_STEP_TASKS_PER_NODE",
}
_CUDA, _ROCR, _HIP = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "ROCR", "HIP"))
GPU_VARIABLES = (_CUDA, _ROCR, _HIP)
_SLURM_GPU_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


class Position(NamedTuple):
    """A rank is number rank of the ranks that its launcher starts on this host."""

    variable: str
    rank: int
    ranks: int


def position(environment: Environment) -> Position:
    present = [name for name, size in _SIZES.items() if name in environment and size in environment]
    if not present:
        raise InputError(
            "--rank needs a launcher; start it with mpirun, mpiexec, srun or torchrun, "
            "or set LOCAL_RANK and LOCAL_WORLD_SIZE"
        )
    first = _position_in(environment, present[0])
    if present[0] == TORCHRUN and present[1:] and "TORCHELASTIC_RUN_ID" not in environment:
        # A script may only have copied the real launcher's numbers for PyTorch.
        outer = _position_in(environment, present[1])
        return outer if outer[1:] == first[1:] else first
    return first


def _position_in(environment: Environment, variable: str) -> Position:
    size = _SIZES[variable]
    rank, count = environment[variable].strip(), environment[size].strip()
    if variable == SLURM:
        count = _tasks_on_node(count, environment.get("SLURM_NODEID", "0"))
    if not re.fullmatch(r"[0-9]{1,4} [0-9]{1,4}", f"{rank} {count}") or int(rank) >= int(count):
        raise InputError(
            f"{variable}={quote(rank)} is no rank of {size}={quote(environment[size])}; "
            "let the launcher set both"
        )
    return Position(variable, int(rank), int(count))


def _tasks_on_node(text: str, node: str) -> str:
    """Slurm writes 4,4,4,2 as 4(x3),2."""
    before = int(node) if node.isdecimal() else 0
    for tasks, times in re.findall(r"([0-9]+)(?:\(x([0-9]{1,9})\))?", text):
        if (before := before - int(times or 1)) < 0:
            return str(tasks)
    return ""


def slurm_masks(environment: Environment) -> list[CpuSet]:
    """Gives the CPUs that Slurm has bound each task of this host to."""
    if not environment.get("SLURM_CPU_BIND_TYPE", "").startswith("mask_cpu"):
        return []
    masks = re.findall(r"0x([0-9a-fA-F]+)", environment.get("SLURM_CPU_BIND_LIST", ""))
    return [
        from_bytes(bytes.fromhex(mask.zfill(len(mask) + len(mask) % 2))[::-1]) for mask in masks
    ]


def slurm_binds_gpus(environment: Environment) -> bool:
    return any(environment.get(name, "none") != "none" for name in _SLURM_GPU_BINDING)


def visible_gpus(usable: Sequence[RuntimeGpu], environment: Environment) -> list[RuntimeGpu]:
    """usable has those that this process may open. HIP's list picks from what ROCm's leaves."""
    nvidia, amd, others = _by_vendor(usable)
    amd = _listed(amd, environment.get(_ROCR))
    if _HIP in environment or _ROCR not in environment:
        amd = _listed(amd, environment.get(_HIP, environment.get(_CUDA)))
    return [*_listed(nvidia, environment.get(_CUDA)), *amd, *others]


def _by_vendor(gpus: Sequence[RuntimeGpu]) -> list[list[RuntimeGpu]]:
    vendors = [gpu.device.identity.vendor for gpu in gpus]
    known = [[g for g, own in zip(gpus, vendors) if own == vendor] for vendor in (NVIDIA, AMD)]
    return [*known, [gpu for gpu, own in zip(gpus, vendors) if own not in (NVIDIA, AMD)]]


def _listed(gpus: list[RuntimeGpu], text: str | None) -> list[RuntimeGpu]:
    """As for the runtimes, the list ends at the first word that names no GPU."""
    if text is None:
        return gpus
    found: list[RuntimeGpu] = []
    for word in map(str.strip, text.split(",")):
        named = [
            g
            for n, g in enumerate(gpus)
            if word == str(n) or (len(word) > 4 and g.uuid.startswith(word))
        ]
        if not named:
            break
        found += named[:1]
    return found


def gpu_variables(
    usable: Sequence[RuntimeGpu], chosen: Sequence[RuntimeGpu]
) -> dict[str, str | None]:
    """None removes a variable that would pick a second time from what ours has left."""
    nvidia, amd, _ = _by_vendor(usable)
    values: dict[str, str | None] = {}
    if numbers := ",".join(str(amd.index(gpu)) for gpu in chosen if gpu in amd):
        values.update({_ROCR: numbers, _HIP: None, "GPU_DEVICE_ORDINAL": None, _CUDA: None})
    if numbers := ",".join(str(nvidia.index(gpu)) for gpu in chosen if gpu in nvidia):
        values.update({_CUDA: numbers, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    return values


def default_variables(machine: Machine, rank: Rank) -> dict[str, str]:
    """Gives the variables that a rank gets unless the user has set them."""
    values = {name: str(value) for name, value in exports.openmp(machine, rank.cpus).values.items()}
    if ports := [f"{name}:1" for nic in rank.nics if (name := nic.rdma_name)]:
        values["UCX_NET_DEVICES"] = ",".join(ports)
    return values


def addresses(devices: Sequence[Device]) -> list[str]:
    return [device.address for device in devices]
