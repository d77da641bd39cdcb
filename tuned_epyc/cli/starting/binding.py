"""Binds this process to CPUs, and its command to memory."""

from __future__ import annotations

import os

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Machine


def pin(host: Host, cpus: CpuSet) -> None:
    """The kernel silently drops the CPUs that the caller's cgroup lacks."""
    try:
        host.set_affinity(0, cpus)
        missing = cpus - host.affinity(0)
    except OSError:
        missing = cpus
    if missing:
        raise HostError(f"this process's cgroup does not allow CPUs {pack(missing)}; choose others")


def memory_policy(machine: Machine, cpus: CpuSet, policy: str | None) -> list[str]:
    if not policy:
        return []
    if not is_installed("numactl"):
        raise HostError("--memory needs numactl; install it")
    nodes = pack(machine.memory_nodes(cpus))
    flags = {
        "local": "--localalloc",
        "bind": f"--membind={nodes}",
        "interleave": f"--interleave={nodes}",
    }
    return ["numactl", flags[policy], "--"]


def is_installed(program: str) -> bool:
    """Importing shutil for its which would add a tenth to the start of a rank."""
    paths = (
        os.path.join(folder, program) for folder in ([""] if "/" in program else os.get_exec_path())
    )
    return any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths)
