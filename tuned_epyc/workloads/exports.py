"""A layout in other tools' terms. Each takes the CPUs that work may use; the rest is the OS's."""

from __future__ import annotations

from typing import NamedTuple

from tuned_epyc.errors import FitError
from tuned_epyc.machine.cpuset import CpuSet, pack, runs
from tuned_epyc.machine.model import Machine

_KUBELET_ADVICE = (
    "the kubelet will not start with its old state: drain the node, and delete "
    "/var/lib/kubelet/cpu_manager_state before you restart it"
)


class Export(NamedTuple):
    values: dict[str, object]
    text: str
    advice: str = ""


def openmp(machine: Machine, work: CpuSet) -> Export:
    def place(cpus: CpuSet) -> str:
        parts = (f"{a}:{b - a + 1}" if b > a else str(a) for a, b in runs(cpus))
        return "{" + ",".join(parts) + "}"

    places = ",".join(place(cpus) for domain in machine.domains if (cpus := domain.cpus & work))
    values: dict[str, object] = {
        "OMP_NUM_THREADS": str(sum(not core.isdisjoint(work) for core in machine.cores)),
        "OMP_PLACES": places,
        "OMP_PROC_BIND": "spread",
    }
    return Export(values, "\n".join(f"export {name}='{value}'" for name, value in values.items()))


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
    lines.append(f'reservedSystemCPUs: "{reserved}"')
    return Export(values, "\n".join(lines), _KUBELET_ADVICE)


def nova(work: CpuSet, housekeeping: CpuSet) -> Export:
    """Nova runs emulator threads, and guests that are not pinned, on the shared set."""
    sets = {"cpu_dedicated_set": work, "cpu_shared_set": housekeeping - work}
    values: dict[str, object] = {name: pack(cpus) for name, cpus in sets.items() if cpus}
    return Export(values, "\n".join(["[compute]", *(f"{k} = {v}" for k, v in values.items())]))
