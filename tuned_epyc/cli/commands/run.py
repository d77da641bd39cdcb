"""tuned-epyc run. Each step replaces this process, so the command is the caller's own child."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from tuned_epyc.cli import inputs
from tuned_epyc.errors import HostError, InputError, quote
from tuned_epyc.host.system import Host
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import MAX_CPUS, CpuSet, pack
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import selectors
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import POOLS_SLICE, Slice

NOT_FOUND = 127


def main(arguments: Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command or bool(arguments.pool) == bool(arguments.cpus):
        raise InputError(
            "write tuned-epyc run --pool NAME -- COMMAND, or --cpus SELECTOR for --pool"
        )
    selector = selectors.parse(arguments.cpus or f"pool:{arguments.pool}")
    machine, plan = source.load("/", devices=selector.uses("os", "pci")), inputs.active_plan()
    cpus = inputs.select(selector, machine, plan)
    if not shutil.which(command[0]):
        print(f"tuned-epyc: {quote(command[0])}: command not found", file=sys.stderr)
        return NOT_FOUND
    host, unit = Host(), _slice(plan, arguments.pool, cpus)
    command = [*_memory_policy(machine, cpus, arguments.memory), *command]
    if unit == POOLS_SLICE and not _is_in(unit):
        # It comes here again from inside that slice, where it can join the pools' balancers.
        command = [*_scope(unit), *_again(arguments)]
    elif unit == POOLS_SLICE and plan:
        _share_balancer(host, plan)
        _pin(host, cpus)
    elif unit:
        host.set_affinity(0, range(MAX_CPUS))  # The caller's own pinning would follow it in.
        pinning = ["taskset", "--cpu-list", pack(cpus)] if arguments.cpus else []
        command = [*_scope(unit), *pinning, *command]
    else:
        _pin(host, cpus)
    # Python ignores these signals, and may add to the environment.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    entries = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    return os.execvpe(command[0], command, {name: value for name, _, value in entries if name})


def _slice(plan: Plan | None, pool: str | None, cpus: CpuSet) -> str | None:
    """Only root can join a system slice. Under steer, affinity alone reaches the CPUs."""
    needed = plan.layout.slice_for(cpus) if plan else None
    if os.geteuid() == 0:
        return needed or (plan.layout.slice_of(pool) if pool and plan and plan.of(Slice) else None)
    if needed and f"/{needed}/" not in Host().get("/proc/self/cgroup"):
        raise HostError(
            f"only root can start a command on CPUs {pack(cpus)}; use sudo, "
            f"or a service with Slice={needed} and User="
        )
    return None


def _is_in(unit: str) -> bool:
    return os.path.dirname(Host().get("/proc/self/cgroup")).endswith(f"/{unit}")


def _again(arguments: Namespace) -> list[str]:
    memory = ["--memory", arguments.memory] if arguments.memory else []
    words = ["run", f"--cpus={arguments.cpus}", *memory, *arguments.command]
    return [sys.executable, os.path.abspath(sys.argv[0]), *words]


def _share_balancer(host: Host, plan: Plan) -> None:
    """The daemon gives each pool its own again when this work has ended."""
    from tuned_epyc.host import reconciler

    if os.geteuid() == 0:
        reconciler.converge_slices(host, plan)


def _pin(host: Host, cpus: CpuSet) -> None:
    """The kernel silently drops the CPUs that the caller's cgroup lacks."""
    try:
        host.set_affinity(0, cpus)
        missing = cpus - host.affinity(0)
    except OSError:
        missing = cpus
    if missing:
        raise HostError(f"this process's cgroup does not allow CPUs {pack(missing)}; choose others")


def _scope(unit: str) -> list[str]:
    # From systemd 254 on, systemd-run may expand $NAME in the command unless told not to.
    usage = subprocess.run(["systemd-run", "--help"], capture_output=True, text=True, check=False)
    literal = ["--expand-environment=no"] if "--expand-environment" in usage.stdout else []
    return ["systemd-run", "--scope", "--quiet", "--collect", f"--slice={unit}", *literal, "--"]


def _memory_policy(machine: Machine, cpus: CpuSet, policy: str | None) -> list[str]:
    if not policy:
        return []
    if not shutil.which("numactl"):
        raise HostError("--memory needs numactl; install it")
    nodes = pack(machine.memory_nodes(cpus))
    flags = {
        "local": "--localalloc",
        "bind": f"--membind={nodes}",
        "interleave": f"--interleave={nodes}",
    }
    return ["numactl", flags[policy], "--"]
