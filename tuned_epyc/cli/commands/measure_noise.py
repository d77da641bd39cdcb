"""tuned-epyc measure noise counts what interrupts each pool, and says what would stop it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from argparse import Namespace
from collections.abc import Mapping

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import noise as drawing
from tuned_epyc.cli.rendering import progress, text
from tuned_epyc.cli.starting.pool import own_command
from tuned_epyc.errors import FitError, HostError, some
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.sysfs import online_cpus
from tuned_epyc.observe import occupancy
from tuned_epyc.observe.measure import gaps, noise
from tuned_epyc.policy import values
from tuned_epyc.policy.plan import Plan


def main(arguments: Namespace) -> int:
    seconds = parse_flag("--seconds", arguments.seconds, values.seconds)
    host, plan = Host(), inputs.required_plan()
    pools = _pools(host, plan, arguments.pool)
    spinners = _spinners(arguments, host, plan, pools, seconds) if arguments.gaps else {}
    with contextlib.suppress(OSError):  # The caller is in a pool's slice, and cannot leave it.
        host.set_affinity(0, plan.layout.housekeeping)
    with progress.shown("Watching") as show:
        report = noise.watch(host, plan, pools, seconds, show)
    histograms = {}
    with progress.shown("Spinning") as show:
        for number, (pool, command) in enumerate(spinners.items()):
            show(number / len(spinners))
            histograms[pool] = _spin(pool, command)
    is_noisy = any(s.cause.is_avoidable for pool in report.pools for s in pool.sources)
    if arguments.json:
        documents = [_document(pool, histograms.get(pool.pool)) for pool in report.pools]
        text.print_json(
            {"seconds": seconds, "ok": not is_noisy, "pools": documents, "notes": report.notes}
        )
    else:
        blocks = []
        for own in report.pools:
            blocks.append("\n".join(drawing.draw(own, seconds, each=arguments.all)))
            blocks += ["\n".join(drawing.histogram(histograms[own.pool]))] if histograms else []
        print(
            "\n\n".join(
                [*blocks, *(text.wrap(note, "note: ", text.YELLOW) for note in report.notes)]
            )
        )
    return 1 if is_noisy else 0


def _pools(host: Host, plan: Plan, name: str | None) -> dict[str, CpuSet]:
    if not plan.layout.pools:
        raise FitError(
            f"{plan.profile} has no pools; set epyc_isolation to steer, evict or confine"
        )
    names, online = (
        [inputs.pool_named(plan, name)] if name else plan.layout.pools,
        online_cpus(host),
    )
    if not (pools := {own: cpus for own in names if (cpus := plan.layout.owned_by(own) & online)}):
        raise FitError("the CPUs of the pool are offline; bring them online")
    return pools


def _spinners(
    arguments: Namespace, host: Host, plan: Plan, pools: Mapping[str, CpuSet], seconds: float
) -> dict[str, list[str]]:
    if os.geteuid():
        raise HostError("--gaps needs root; use sudo")
    if not arguments.force and (
        busy := [p for p in occupancy.busy_pools(host, plan) if p in pools]
    ):
        raise FitError(
            f"--gaps would slow the work in pool {some(busy)}; choose another, or add --force"
        )
    unused = plan.layout.unused_cpus
    return {pool: gaps.command(host, cpus - unused, seconds) for pool, cpus in pools.items()}


def _spin(pool: str, command: list[str]) -> gaps.Gaps:
    done = subprocess.run(
        [*own_command(), "run", f"--pool={pool}", "--", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return gaps.parse(command[0], done.stdout)


def _document(pool: noise.PoolNoise, histogram: gaps.Gaps | None) -> dict[str, object]:
    sources = [
        {
            "kind": source.cause.kind,
            "name": source.cause.name,
            "count": source.total,
            "by_cpu": source.by_cpu,
            "avoidable": source.cause.is_avoidable,
            "remedy": source.cause.remedy,
        }
        for source in pool.sources
    ]
    return {
        "name": pool.pool,
        "cpus": pool.cpus,
        "sources": sources,
        "gaps": histogram and histogram._asdict(),
    }
