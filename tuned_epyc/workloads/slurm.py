"""Describes a node and its GPUs to Slurm."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tuned_epyc.errors import FitError, InputError
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Machine, RuntimeGpu
from tuned_epyc.policy import selectors
from tuned_epyc.workloads.exports import Export
from tuned_epyc.workloads.ranks import nearest_cpus

# Slurm drains a node with less memory than its line says, and each kernel leaves another amount.
_MARGIN_PERCENT, _LEAST_MARGIN = 2, 128 << 20
_AS_SOCKET = {"numa": "numa_node_as_socket", "l3": "l3cache_as_socket"}


def node_name(text: str) -> str:
    if not re.fullmatch(r"[\w.,\[\]-]{1,1024}", text, re.ASCII):
        raise InputError("write a host name, or a list such as gpu[01-16]")
    return text


def node(machine: Machine, work: CpuSet, name: str, socket: str, memory: int, gpus: int) -> Export:
    sockets, threads = len(_sockets(machine, socket)), len(machine.cores[0])
    values: dict[str, object] = {
        "NodeName": name,
        "CPUs": len(machine.cpus),
        "Boards": 1,
        "SocketsPerBoard": sockets,
        "CoresPerSocket": len(machine.cores) // sockets,
        "ThreadsPerCore": threads,
    }
    if memory:
        margin = max(_LEAST_MARGIN, memory * _MARGIN_PERCENT // 100)
        values["RealMemory"] = max(1, (memory - margin) >> 20)
    # Slurm numbers the threads of core 0, then of core 1, and sets whole cores aside.
    aside = (index for index, core in enumerate(machine.cores) if not core <= work)
    if abstract := frozenset(index * threads + n for index in aside for n in range(threads)):
        values["CpuSpecList"] = pack(abstract)
    cluster: dict[str, object] = {}
    if socket in _AS_SOCKET:
        cluster["SlurmdParameters"] = _AS_SOCKET[socket]
    if gpus:
        cluster["GresTypes"], values["Gres"] = "gpu", f"gpu:{gpus}"
    lines = [*(_line({key: value}) for key, value in cluster.items()), _line(values)]
    return Export({**values, **cluster}, "\n".join(lines))


def gres(
    machine: Machine, work: CpuSet, gpus: Sequence[RuntimeGpu], name: str | None, socket: str
) -> Export:
    """Slurm wants the files in their order, and refuses Cores= that are not whole sockets."""
    if not gpus:
        raise FitError("this machine has no GPU, so it needs no gres.conf")
    sockets, entries = _sockets(machine, socket), []
    for gpu in sorted(gpus, key=lambda gpu: (len(gpu.file), gpu.file)):
        # Its own L3 may be all housekeeping, of which no job gets a core.
        local = machine.local_cpus(gpu.device) | nearest_cpus(machine, gpu.device, work)
        near = union(cpus for cpus in sockets if cpus & local)
        cores = frozenset(index for index, core in enumerate(machine.cores) if core <= near)
        host = {"NodeName": name} if name else {}
        entries.append({**host, "Name": "gpu", "File": gpu.file, "Cores": pack(cores)})
    return Export({"gres": entries}, "\n".join(_line({**entry}) for entry in entries))


def _sockets(machine: Machine, socket: str) -> Sequence[CpuSet]:
    sockets = selectors.objects(machine, socket)
    if len({*map(len, sockets)}) != 1 or len({*map(len, machine.cores)}) > 1:
        way_out = "bring any offline CPUs online" if socket == "package" else "use another --socket"
        raise FitError(f"Slurm needs equal sockets and cores, and these are not; {way_out}")
    return sockets


def _line(values: dict[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())
