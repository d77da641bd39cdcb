"""tuned-epyc ps shows who runs in each pool."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import pool_table, text
from tuned_epyc.errors import HostError
from tuned_epyc.host import cgroups
from tuned_epyc.host.system import Host
from tuned_epyc.machine.sysfs import read_topology
from tuned_epyc.observe import occupancy
from tuned_epyc.observe.occupancy import PoolUsage
from tuned_epyc.policy import values


def main(arguments: Namespace) -> int:
    seconds = parse_flag("--seconds", arguments.seconds, values.seconds)
    host, plan = Host(), inputs.required_plan()
    if not host.exists(f"{cgroups.ROOT}/cgroup.controllers"):
        raise HostError("ps needs cgroup v2; boot with systemd.unified_cgroup_hierarchy=1")
    machine = read_topology(host)
    pools = occupancy.measure(host, machine, plan, seconds, monitors_quiet=arguments.monitor_quiet)
    misplaced = sorted(occupancy.misplaced(host, machine, plan, pools))
    if arguments.json:
        text.print_json(
            {
                "profile": plan.profile,
                "isolation": plan.layout.isolation,
                "pools": [_document(pool, pools) for pool in pools],
                "misplaced": [each._asdict() for each in misplaced],
            }
        )
    else:
        print(pool_table.draw(pools, misplaced, each=arguments.all))
    return 0


def _document(pool: PoolUsage, pools: Sequence[PoolUsage]) -> dict[str, object]:
    return {
        "name": pool.role.removeprefix("pool:"),
        "role": pool.role,
        "cpus": pool.cpus,
        "load": round(pool.load, 2),
        "free": pool.free,
        "cache": pool.cache,
        "bandwidth": None if pool.bandwidth is None else round(pool.bandwidth),
        "memory": dict(sorted(pool.memory.items())),
        "workloads": [
            {
                "kind": resident.workload.kind,
                "name": resident.workload.name,
                "cpus": resident.cpus,
                "threads": len(resident.threads),
                "load": round(load, 2),
                "memory": dict(sorted(memory.items())),
            }
            for resident, load, memory in pool.users
        ],
        "pinned": [
            {"kind": workload.kind, "name": workload.name, "cpus": cpus}
            for workload, cpus in occupancy.pinned_into(pool.role, pools)
        ],
    }
