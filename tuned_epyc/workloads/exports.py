"""A layout in other tools' terms. Each takes the CPUs that work may use; the rest is the OS's."""

from __future__ import annotations

from typing import NamedTuple

from tuned_epyc.errors import FitError
from tuned_epyc.machine.cpuset import CpuSet, pack, runs
from tuned_epyc.machine.model import Machine


class Export(NamedTuple):
    values: dict[str, object]
    text: str


def openmp(machine: Machine, work: CpuSet) -> Export:
    def place(cpus: CpuSet) -> str:
        parts = (f"{a}:{b - a + 1}" if b > a else str(a) for a, b in runs(cpus))
        return "{" + ",".join(parts) + "}"

    places = ",".join(place(cpus) for domain in machine.domains if (cpus := domain.cpus & work))
    values: dict[str, object] = {"OMP_PLACES": places, "OMP_PROC_BIND": "spread"}
    return Export(values, "\n".join(f"export {name}='{value}'" for name, value in values.items()))


def slurm(machine: Machine, work: CpuSet, name: str, memory: int) -> Export:
    sockets, threads = len(machine.packages), len(machine.cores[0])
    if len({*map(len, machine.packages)}) > 1 or len({*map(len, machine.cores)}) > 1:
        raise FitError("Slurm needs equal sockets and cores; bring the offline CPUs online")
    values: dict[str, object] = {
        "NodeName": name,
        "CPUs": len(machine.cpus),
        "Boards": 1,
        "SocketsPerBoard": sockets,
        "CoresPerSocket": len(machine.cores) // sockets,
        "ThreadsPerCore": threads,
    }
    if memory:
        values["RealMemory"] = memory >> 20
    # Slurm numbers the threads of core 0, then of core 1, and sets whole cores aside.
    aside = (index for index, core in enumerate(machine.cores) if not core <= work)
    if abstract := frozenset(index * threads + n for index in aside for n in range(threads)):
        values["CpuSpecList"] = pack(abstract)
    return Export(values, " ".join(f"{key}={value}" for key, value in values.items()))


def kubelet(machine: Machine, work: CpuSet) -> Export:
    if not (reserved := pack(machine.cpus - work)):
        raise FitError("the kubelet's static policy needs reserved CPUs; leave some out of --cpus")
    option = "prefer-align-cpus-by-uncorecache"
    values: dict[str, object] = {
        "cpuManagerPolicy": "static",
        "cpuManagerPolicyOptions": {option: "true"},
        "reservedSystemCPUs": reserved,
    }
    lines = ["cpuManagerPolicy: static", "cpuManagerPolicyOptions:", f'  {option}: "true"']
    return Export(values, "\n".join([*lines, f'reservedSystemCPUs: "{reserved}"']))


def nova(work: CpuSet, housekeeping: CpuSet) -> Export:
    """Nova runs emulator threads, and guests that are not pinned, on the shared set."""
    sets = {"cpu_dedicated_set": work, "cpu_shared_set": housekeeping - work}
    values: dict[str, object] = {name: pack(cpus) for name, cpus in sets.items() if cpus}
    return Export(values, "\n".join(["[compute]", *(f"{k} = {v}" for k, v in values.items())]))
