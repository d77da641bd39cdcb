"""Who else uses the pools' CPUs."""

from __future__ import annotations

from collections.abc import Container, Iterator

from tuned_epyc.errors import some
from tuned_epyc.host import cgroups, tasks
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.settings import POOLS_SLICE, Confinement

_MANAGERS = {
    "machine.slice": "VMs and containers",
    "qemu.slice": "Proxmox's VMs",
    "lxc": "Proxmox's containers",
    "kubepods.slice": "Kubernetes pods",
    "kubepods": "Kubernetes pods",
    "system.slice/slurmd.service": "Slurm's jobs",
    "system.slice/slurmstepd.scope": "Slurm's jobs",
}


def managers(host: Host, but: Container[str] = ()) -> list[str]:
    """Names the running programs that hand out CPUs themselves."""
    running = {
        name: what
        for name, what in _MANAGERS.items()
        if name not in but and cgroups.is_populated(host, f"{cgroups.ROOT}/{name}")
    }
    if "machine.slice" in running:
        from tuned_epyc.host import libvirt  # Its XML parser is slow to import.

        if vms := libvirt.running(host):
            running["machine.slice"] += f": {some(vms)}"
    return [f"{name} ({what})" for name, what in running.items()]


def unknown_pools(host: Host, pools: Container[str]) -> list[str]:
    """Work runs in these slices because of a misspelt Slice=, or because its pool was removed."""
    return [name for name in cgroups.busy_pool_slices(host) if name not in pools]


def outsiders(host: Host, confinement: Confinement, *, pinned: bool = False) -> Iterator[str]:
    """The user threads outside the pools that may leave housekeeping, or only the pinned ones."""
    housekeeping, pools = confinement.cpus, (POOLS_SLICE, *confinement.pool_homes)
    for group in cgroups.walk(host, skip=[*map(cgroups.folder_of, pools)]):
        if group.cpus <= housekeeping:
            continue
        for thread, cpus in cgroups.affinities(host, group, pinned=pinned):
            if cpus <= housekeeping:
                continue
            task = tasks.read(host, thread)
            if task and not task.is_kernel:
                unit = group.folder.removeprefix(cgroups.ROOT) or "the root cgroup"
                yield f"{task} in {unit} on CPUs {pack(cpus)}"
