"""tuned-epyc measure bandwidth times copies through memory, from a core up to a node."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import progress, text
from tuned_epyc.cli.starting.pool import is_directly_in, own_command
from tuned_epyc.errors import FitError, counted, some
from tuned_epyc.host import job, resctrl
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset, memory
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.source import read_machine
from tuned_epyc.observe import occupancy
from tuned_epyc.observe.measure import bandwidth, copying
from tuned_epyc.observe.measure.bandwidth import Trial
from tuned_epyc.policy import values
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import CacheShare


def main(arguments: Namespace) -> int:
    seconds = parse_flag("--seconds", arguments.seconds, values.seconds)
    host = Host()
    machine, plan = read_machine(host), inputs.active_plan()
    cores = _cores_to_compare(arguments, machine, plan)
    cpus = _usable_cpus(arguments, host, machine, plan)
    reachable = job.cgroup_cpus(host, machine.cpus)
    unit = plan.layout.slice_for(cpus) if plan and not cpus <= reachable else None
    if unit and not is_directly_in(unit):
        again = [*own_command(), *sys.argv[1:], f"--cpus={pack(cpus)}", "--force"]
        os.execv(sys.executable, [*own_command(), "run", f"--cpus={pack(cpus)}", "--", *again])
    if not (cpus := cpus & reachable):
        raise FitError(
            f"this process may use only CPUs {pack(reachable)}; choose those with --cpus"
        )
    for section in _limiting_sections(plan, cpus):
        print(f"tuned-epyc: [{section}] limits the bandwidth of these CPUs", file=sys.stderr)
    free = _free_memory(host, machine)
    l3_size = max((cache.size for cache in resctrl.caches(host).values()), default=0)
    trials = bandwidth.trials(machine, cpus, frozenset(free), cores)
    workers = {trial: bandwidth.workers(machine, trial, l3_size, free) for trial in trials}
    results: dict[Trial, float] = {}
    with progress.shown("Copying") as show:
        for trial in trials:
            show(len(results) / len(trials))
            results[trial] = copying.bytes_per_second(workers[trial], seconds)
    slow = dict(bandwidth.slow_nodes(results))
    if arguments.json:
        listed = [{**trial._asdict(), "bandwidth": round(rate)} for trial, rate in results.items()]
        text.print_json({"results": listed, "slow_nodes": [*slow]})
    else:
        print("\n".join(_draw(results, slow)))
    return 1 if slow else 0


def _cores_to_compare(arguments: Namespace, machine: Machine, plan: Plan | None) -> int | None:
    if arguments.pool:
        plan = plan or inputs.required_plan()
        cpus = plan.layout.pools[inputs.pool_named(plan, arguments.pool)]
        return sum(not core.isdisjoint(cpus) for core in machine.cores)
    return parse_flag("--cores", arguments.cores, values.cpu_count) if arguments.cores else None


def _usable_cpus(arguments: Namespace, host: Host, machine: Machine, plan: Plan | None) -> CpuSet:
    """By default it uses one pool, since work that spans several changes how they are balanced."""
    pools = {name: cpus & machine.cpus for name, cpus in plan.layout.pools.items()} if plan else {}
    busy = occupancy.busy_pools(host, plan) if plan and pools and not arguments.force else []
    if arguments.cpus:
        cpus = inputs.select(inputs.request_of(arguments), machine, plan)
        if not (busy := [name for name in busy if plan and plan.layout.owned_by(name) & cpus]):
            return cpus
    elif not pools:
        return machine.cpus & host.affinity(0)
    elif idle := [cpus for name, cpus in pools.items() if cpus and name not in busy]:
        return max(idle, key=lambda cpus: (not _limiting_sections(plan, cpus), len(cpus)))
    raise FitError(
        f"measuring would slow the work in pool {some(busy)}; choose other --cpus, or add --force"
    )


def _limiting_sections(plan: Plan | None, cpus: CpuSet) -> list[str]:
    return [s.section for s in (plan.of(CacheShare) if plan else ()) if s.steps and s.cpus & cpus]


def _free_memory(host: Host, machine: Machine) -> dict[int, int]:
    """A measurement should push out little page cache, even where that fills the node."""
    listed = "".join(re.findall(r"Mems_allowed_list:\s+(\S+)", host.get("/proc/self/status")))
    nodes = (
        n.id for n in machine.nodes if n.has_memory and (not listed or n.id in cpuset.parse(listed))
    )
    spare = memory.available(host)
    return {
        n: max(free := memory.meminfo(host, n).get("MemFree", 0), min(spare.get(n, free), 4 << 30))
        for n in nodes
    }


def _draw(results: Mapping[Trial, float], slow: Mapping[int, float]) -> Iterator[str]:
    most, rows = max(results.values()), [("WHAT", "CORES", "GB/S", "")]
    for trial, rate in results.items():
        if trial.node == trial.memory:
            name = {"core": "one core", "l3": "one L3", "node": f"node {trial.node}"}.get(
                trial.kind, trial.kind
            )
            rows.append(
                (name, str(len(trial.cpus)), f"{rate / 1e9:.1f}", text.bar(rate / most, 40))
            )
    yield text.table(rows)
    pairs = {
        (trial.node, trial.memory): rate for trial, rate in results.items() if trial.kind == "node"
    }
    if len(pairs) > 1:
        nodes, memories = ([*dict.fromkeys(pair[side] for pair in pairs)] for side in (0, 1))
        heading = ("GB/S, TO MEMORY OF NODE", *map(str, memories))
        cells = [
            (f"from CPUs of node {n}", *(f"{pairs[n, m] / 1e9:.1f}" for m in memories))
            for n in nodes
        ]
        yield "\n" + text.table([heading, *cells])
    packed, spread = [*results][-2:]
    gain, cores = results[spread] / results[packed], counted(len(spread.cpus), "core")
    if packed.cpus == spread.cpus:
        yield f"\nFor {cores}, packed and spread are the same CPUs here."
    else:
        yield f"\nSpread gives {cores} {gain:.2f} times the bandwidth of packed."
    for node, share in slow.items():
        advice = "look for a missing or slower DIMM there, or for other work"
        yield text.wrap(
            f"node {node} has {share:.0%} of the fastest node's bandwidth; {advice}",
            "slow: ",
            text.RED,
        )
