"""Divides a job's cores, GPUs and network cards among its ranks on one host.

Each rank works the whole map out for itself, so the same inputs must always give the same map.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tuned_epyc.errors import FitError, counted
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.machine.model import Device, Machine, index_by_cpu
from tuned_epyc.policy.allocation import deal

T = TypeVar("T")
_Level = Mapping[int, int]  # It gives the socket, node, die or L3 of each CPU.
_LEVELS_IN_A_NODE = 2  # Dies and L3s.


class Rank(NamedTuple):
    cpus: CpuSet
    gpus: tuple[Device, ...] = ()
    nics: tuple[Device, ...] = ()


class _Gpu(NamedTuple):
    device: Device
    home: CpuSet  # The job's CPUs that are nearest to it.


class _Part(NamedTuple):
    cores: Sequence[CpuSet]
    gpus: Sequence[_Gpu]


def place(
    machine: Machine, cpus: CpuSet, count: int, gpus: Sequence[Device], nics: Sequence[Device]
) -> list[Rank]:
    cores = [core & cpus for core in machine.cores if not core.isdisjoint(cpus)]
    if len(cores) < count:
        raise FitError(
            f"{count} ranks need a core each, but the job has {counted(len(cores), 'core')} "
            f"(CPUs {pack(cpus)}); start fewer ranks on this host, or give the job more cores"
        )
    levels = (
        machine.packages,
        [node.cpus for node in machine.nodes],
        [union(domain.cpus for domain in die) for die in zen.dies(machine)],
        [domain.cpus for domain in machine.domains],
    )
    extra = _far_extras(machine, cpus, count, gpus)
    whole = _Part(cores, [_Gpu(g, nearest_cpus(machine, g, cpus)) for g in gpus if g not in extra])
    parts = _divide(whole, count, [*map(index_by_cpu, levels)])
    ranks = [Rank(union(part.cores), tuple(gpu.device for gpu in part.gpus)) for part in parts]
    if count <= len(gpus):
        _end_sharing(ranks)
    pairs = zip(with_nics(machine, ranks, nics), _equal_runs(extra, count))
    return [rank._replace(gpus=(*rank.gpus, *more)) for rank, more in pairs]


def _far_extras(machine: Machine, cpus: CpuSet, count: int, gpus: Sequence[Device]) -> list[Device]:
    """Gives the GPUs of nodes where the job has no CPU, but for those that a rank needs."""
    nodes = {None, *(node.id for node in machine.nodes if node.cpus & cpus)}
    far = [gpu for gpu in gpus if gpu.node not in nodes and not machine.local_cpus(gpu) & cpus]
    near = len(gpus) - len(far)
    return far[max(0, count - near) :] if near else []


def _end_sharing(ranks: list[Rank]) -> None:
    """Gives a rank that shares its GPU another rank's spare one, even a far one."""
    taken = set[str]()
    for number, rank in enumerate(ranks):
        if not taken.isdisjoint(gpu.address for gpu in rank.gpus):
            users = Counter(gpu.address for own in ranks for gpu in own.gpus)
            spare = [
                (n, g)
                for n, own in enumerate(ranks)
                if len(own.gpus) > 1
                for g in own.gpus
                if users[g.address] == 1
            ]
            if not spare:
                return
            giver, gpu = min(spare, key=lambda pair: abs(pair[0] - number))
            ranks[giver] = ranks[giver]._replace(
                gpus=tuple(g for g in ranks[giver].gpus if g != gpu)
            )
            ranks[number] = rank._replace(gpus=(gpu,))
        taken.update(gpu.address for gpu in ranks[number].gpus)


def nearest_cpus(machine: Machine, gpu: Device, cpus: CpuSet) -> CpuSet:
    if local := machine.local_cpus(gpu) & cpus:
        return local
    if gpu.node is None:
        return cpus
    nearest = machine.nearest(gpu.node, (node for node in machine.nodes if node.cpus & cpus))
    return nearest.cpus & cpus if nearest else cpus


def _divide(part: _Part, count: int, levels: Sequence[_Level]) -> list[_Part]:
    """Goes from sockets down to L3s, so that a rank crosses no border that it need not cross."""
    if count == 1 and not part.gpus:
        return [part]
    if not levels or any(len({levels[0].get(cpu) for cpu in g.home}) > 1 for g in part.gpus):
        return _divide_among_equals(part, count, levels)
    parts = _divide_along_borders(part, count, levels)
    if not part.gpus and len(levels) <= _LEVELS_IN_A_NODE and _is_lopsided(parts):
        return _divide_among_equals(part, count, ())
    return parts


def _divide_along_borders(part: _Part, count: int, levels: Sequence[_Level]) -> list[_Part]:
    groups = _groups(part, levels[0])
    near = [group for group in groups if group.gpus or not part.gpus]
    if count < len(near):
        return [_as_one_part(run, levels[1:]) for run in _equal_runs(near, count)]
    seats = min(count, sum(len(group.cores) for group in near))
    weights = [len(group.gpus or group.cores) for group in near]
    more = deal(seats - len(near), [len(g.cores) - 1 for g in near], [1] * len(near), weights)
    parts = [p for group, n in zip(near, more) for p in _divide(group, 1 + n, levels[1:])]
    if seats < count:  # Only then does a rank leave the cores beside the GPUs.
        far = [core for group in groups if not group.gpus for core in group.cores]
        parts += _divide_among_equals(_Part(far, part.gpus), count - seats, levels)
    return parts


def _is_lopsided(parts: Sequence[_Part]) -> bool:
    """The smallest rank sets a job's pace, which matters more than the borders of L3s."""
    sizes = [len(part.cores) for part in parts]
    return max(sizes) > 1.5 * min(sizes) and min(sizes) < sum(sizes) // len(sizes)


def _divide_among_equals(part: _Part, count: int, levels: Sequence[_Level]) -> list[_Part]:
    """No core here is nearer to one of the GPUs than any other."""
    if part.gpus and levels:
        shares = [own.cores for own in _divide(_Part(part.cores, ()), count, levels)]
    else:
        shares = _equal_runs(part.cores, count)
    if len(part.gpus) >= count or not part.gpus:
        return [*map(_Part, shares, _equal_runs(part.gpus, count))]
    return [_Part(own, [part.gpus[n * len(part.gpus) // count]]) for n, own in enumerate(shares)]


def _groups(part: _Part, level: _Level) -> list[_Part]:
    cores: dict[int | None, list[CpuSet]] = {}
    for core in part.cores:
        cores.setdefault(level.get(min(core)), []).append(core)
    gpus: dict[int | None, list[_Gpu]] = {}
    for gpu in part.gpus:
        gpus.setdefault(level.get(min(gpu.home)), []).append(gpu)
    return [_Part(own, gpus.get(key, ())) for key, own in cores.items()]


def _as_one_part(groups: Sequence[_Part], levels: Sequence[_Level]) -> _Part:
    parts = [part for group in groups for part in _divide(group, 1, levels)]
    return _Part([core for p in parts for core in p.cores], [gpu for p in parts for gpu in p.gpus])


def _equal_runs(items: Sequence[T], count: int) -> list[Sequence[T]]:
    return [items[n * len(items) // count : (n + 1) * len(items) // count] for n in range(count)]


def fastest_nics(devices: Sequence[Device]) -> list[Device]:
    """Ranks talk over the fastest cards of the best kind: InfiniBand, then RDMA, then any."""
    nics = sorted((device for device in devices if device.is_nic), key=lambda nic: nic.address)
    infiniband = [nic for nic in nics if nic.kind == "infiniband"]
    best = infiniband or [nic for nic in nics if nic.rdma_name] or nics
    fastest = max((nic.link_speed for nic in best), default=0)
    return [nic for nic in best if nic.link_speed >= fastest / 2]


def with_nics(machine: Machine, ranks: Sequence[Rank], nics: Sequence[Device]) -> Iterator[Rank]:
    """Each GPU gets the card below its own PCIe switch, else the nearest that is least used."""
    load = Counter[str]()

    def nearest(cpus: CpuSet, bridges: Sequence[str]) -> Device:
        node = machine.node_by_id.get(machine.node_of.get(min(cpus), -1))

        def distance(nic: Device) -> tuple[int, int, int]:
            hops = node.distance(nic.node) if node and nic.node is not None else 0
            return -len({*bridges} & {*nic.bridges}), hops, load[nic.address]

        load[(nic := min(nics, key=distance)).address] += 1
        return nic

    for rank in ranks:
        places = [(gpu.cpus or rank.cpus, gpu.bridges) for gpu in rank.gpus]
        chosen = [nearest(*own) for own in places or [(rank.cpus, ())] if nics]
        yield rank._replace(nics=tuple({nic.address: nic for nic in chosen}.values()))
