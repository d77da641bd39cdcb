"""Writes the state of the tuning in Prometheus's text format. No IRQ gets a series."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tuned_epyc.host import cgroups
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.host.system import Host
from tuned_epyc.machine import memory
from tuned_epyc.machine.model import Machine, index_by_cpu
from tuned_epyc.observe import occupancy, usage
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import Hugepages

_Samples = Iterable[tuple[Mapping[str, object], float]]


def render(
    host: Host, machine: Machine, plan: Plan, findings: Sequence[Finding], *, is_ok: bool
) -> str:
    states = Counter((finding.setting.plugin, finding.state) for finding in findings)
    plugins = sorted({plugin for plugin, _ in states})
    profile = (
        [({"profile": plan.profile, "isolation": plan.layout.isolation}, 1)] if plan.profile else []
    )
    families = [
        _family("ok", "1 if an EPYC profile is active and passes verify", [({}, is_ok)]),
        _family("profile_info", "The active profile", profile),
        _family(
            "problems", "The parts of the profile that are not in force", [({}, len(plan.problems))]
        ),
        _family(
            "settings",
            "The settings in each state",
            (
                ({"plugin": p, "state": state.value}, states[p, state])
                for p in plugins
                for state in State
            ),
        ),
        *_hugepages(host, machine, plan),
        _family("cpu_info", "The pool, L3 and node of each CPU", _cpus(machine, plan)),
        *(_pools(host, plan) if plan.layout.pools else ()),
    ]
    return "".join(families)


def _hugepages(host: Host, machine: Machine, plan: Plan) -> Iterator[str]:
    wanted = {(pool.node, pool.size): pool.count for pool in plan.of(Hugepages)}
    held = {(node.id, size): n for node in machine.nodes for size, n in node.hugepages.items()}
    free = {pool: memory.pool_count(host, *pool, "free") for pool in held}
    for name, text, counts in (
        ("wanted", "The hugepages that the profile asks for", wanted),
        ("reserved", "The hugepages that the kernel has reserved", held),
        ("free", "The hugepages that nothing uses", free),
    ):
        samples = (({"node": node, "size": size}, n) for (node, size), n in counts.items())
        yield _family(f"hugepages_{name}", text, samples)


def _cpus(machine: Machine, plan: Plan) -> _Samples:
    roles = plan.layout.whole_roles if plan.layout.pools else {}
    pool_of = {cpu: role.removeprefix("pool:") for role, cpus in roles.items() for cpu in cpus}
    l3_of = index_by_cpu(machine.l3s)
    for cpu in sorted(machine.cpus):
        place = {"l3": l3_of.get(cpu, ""), "node": machine.node_of.get(cpu, "")}
        yield {"cpu": cpu, "pool": pool_of.get(cpu, ""), **place}, 1


def _pools(host: Host, plan: Plan) -> Iterator[str]:
    times, ticks = usage.cpu_times(host), os.sysconf("SC_CLK_TCK")
    residents = Counter(
        r for own in occupancy.residents(host, plan) for r in (own.role, *own.pinned_into)
    )
    roles = [
        ({"pool": role.removeprefix("pool:")}, role, cpus)
        for role, cpus in plan.layout.roles.items()
    ]
    yield _family(
        "pool_cpus", "The CPUs of each pool", ((pool, len(cpus)) for pool, _, cpus in roles)
    )
    busy = ((pool, sum(times[f"busy {cpu}"] for cpu in cpus) / ticks) for pool, _, cpus in roles)
    yield _family("pool_busy_seconds_total", "The time that a pool's CPUs were busy", busy)
    users = ((pool, residents[role]) for pool, role, _ in roles)
    yield _family("pool_workloads", "The units, containers and VMs in each pool", users)
    sizes = (({"pool": p}, _memory_of(host, plan.slices_of(p))) for p in plan.layout.pools)
    yield _family("pool_memory_bytes", "The memory that is charged to a pool's slice", sizes)


def _memory_of(host: Host, slices: Iterable[str]) -> int:
    return sum(int(host.get(f"{cgroups.folder_of(unit)}/memory.current") or 0) for unit in slices)


def _family(name: str, text: str, samples: _Samples) -> str:
    name, kind = f"tuned_epyc_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = [f"{name}{_labels(labels)} {value:.15g}\n" for labels, value in samples]
    return "".join([f"# HELP {name} {text}.\n# TYPE {name} {kind}\n", *lines]) if lines else ""


def _labels(labels: Mapping[str, object]) -> str:
    """No value needs escaping: TuneD and the planner allow only plain names."""
    return (
        "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"
        if labels
        else ""
    )
