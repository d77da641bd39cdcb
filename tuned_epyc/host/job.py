"""Finds the CPUs, GPUs and network cards that the job of this rank may use."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, NamedTuple

from tuned_epyc.errors import FitError
from tuned_epyc.host import tasks
from tuned_epyc.host.system import APPLIED_PLAN, Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Device, Machine, RuntimeGpu
from tuned_epyc.workloads import launchers
from tuned_epyc.workloads.launchers import Environment, Position
from tuned_epyc.workloads.ranks import fastest_nics

# These bind each rank by rules of their own, within the CPUs that they were given themselves.
_BINDERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra", "palsd")


class Launcher(NamedTuple):
    pid: int
    name: str
    environment: Environment | None  # Only root may read that of Slurm's.


def launcher(host: Host, variable: str, value: str) -> Launcher:
    """It is the first ancestor that is not this rank. A wrapper script may lie between."""
    pid = os.getppid()
    while True:
        environment = None
        with contextlib.suppress(OSError):
            environment = tasks.environment_of(host, pid)
        fields = host.get(f"/proc/{pid}/stat").rpartition(") ")[2].split()
        if not environment or environment.get(variable) != value or not fields:
            return Launcher(pid, host.get(f"/proc/{pid}/comm"), environment)
        pid = int(fields[1])


def cpus(host: Host, position: Position, parent: Launcher, environment: Environment) -> CpuSet:
    """The launcher may have bound this rank to a part of them."""
    if position.variable == launchers.SLURM and (step := union(launchers.slurm_masks(environment))):
        return step & cgroup_cpus(host, step)
    own = frozenset(host.affinity(parent.pid if parent.name.startswith(_BINDERS) else 0))
    return own & cgroup_cpus(host, own)


def cgroup_cpus(host: Host, otherwise: CpuSet) -> CpuSet:
    """Only the cgroups that have the cpuset controller tell."""
    for line in host.get("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_v1 = "cpuset" in controllers
        while is_v1 or not controllers:
            file = (
                f"cpuset{path}/cpuset.effective_cpus" if is_v1 else f"{path}/cpuset.cpus.effective"
            )
            if found := host.cpus(f"/sys/fs/cgroup/{file}"):
                return found
            if path == "/":
                break
            path = os.path.dirname(path)
    return otherwise


def _applied_layout(host: Host) -> dict[str, Any]:
    """Loading the whole plan would double the start of a rank."""
    layout: dict[str, Any] = json.loads(host.get(APPLIED_PLAN) or "{}").get("layout", {})
    return layout


def with_inherited_mask_lifted(host: Host, machine: Machine, allowed: CpuSet) -> CpuSet:
    """Under evict a job starts on housekeeping, and may leave it."""
    layout = _applied_layout(host)
    is_evicted = layout.get("isolation") == "evict" and allowed <= cpuset.parse(
        layout["housekeeping"]
    )
    return cgroup_cpus(host, machine.cpus) if is_evicted else allowed


def cpus_for_work(host: Host, allowed: CpuSet) -> CpuSet:
    """Leaves out housekeeping, and the named pools unless the job lies in them."""
    layout = _applied_layout(host)
    if not (pools := {name: cpuset.parse(own) for name, own in layout.get("pools", {}).items()}):
        return allowed
    lies_in_pools = allowed.isdisjoint(cpuset.parse(layout["housekeeping"]))
    named = union(pools.values()) if lies_in_pools else NO_CPUS
    if work := allowed & pools.get("isolated", NO_CPUS) or allowed & named:
        return work
    raise FitError(
        f"the job may use only CPUs {pack(allowed)}, which are housekeeping or for other work; "
        "start its launcher in a pool, with tuned-epyc run --pool NAME or a units. line"
    )


def may_use(host: Host, gpu: RuntimeGpu) -> bool:
    """A runtime does not count a GPU that the job's cgroup denies it."""
    if gpu.uuid and gpu.file.startswith("/dev/nvidia") and not host.exists("/dev/nvidiactl"):
        return True  # The first program that uses a GPU makes NVIDIA's files.
    return os.access(host.path(gpu.file), os.R_OK | os.W_OK)


def usable_nics(host: Host, machine: Machine) -> list[Device]:
    def is_down(nic: Device) -> bool:
        if name := nic.rdma_name:
            return "DOWN" in host.get(f"/sys/class/infiniband/{name}/ports/1/state")
        return {host.get(f"/sys/class/net/{name}/operstate") for name in nic.names} == {"down"}

    return fastest_nics(
        [device for device in machine.devices if device.is_nic and not is_down(device)]
    )
