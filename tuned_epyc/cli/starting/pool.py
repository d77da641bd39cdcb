"""Gets a command into a pool, or onto the CPUs of a selector."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.cli.starting.binding import memory_policy, pin
from tuned_epyc.errors import HostError
from tuned_epyc.host.system import Host
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import MAX_CPUS, CpuSet, pack
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import POOLS_SLICE, Slice


def prepare(arguments: Namespace, command: list[str]) -> list[str]:
    """Gives the command with the programs that must come before it."""
    plan = inputs.active_plan()
    request, pool = inputs.request_and_pool(arguments, plan)
    machine = source.load("/", devices=request.where.needs_devices)
    cpus = inputs.select(request, machine, plan)
    host, unit = Host(), _slice(plan, pool, cpus)
    command = [*memory_policy(machine, cpus, arguments.memory), *command]
    if unit:
        _save_pins(host)
    if unit == POOLS_SLICE and not is_directly_in(unit):
        # It comes here again from inside that slice, where it can join the pools' balancers.
        return [*_scope(unit), *_this_command_again(arguments)]
    if unit and unit != POOLS_SLICE:
        host.set_affinity(0, range(MAX_CPUS))  # The caller's own pinning would follow it in.
        pinning = ["taskset", "--cpu-list", pack(cpus)] if arguments.cpus else []
        return [*_scope(unit), *pinning, *command]
    if unit:
        _share_balancer(host)
    pin(host, cpus)
    return command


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


def is_directly_in(unit: str) -> bool:
    return os.path.dirname(Host().get("/proc/self/cgroup")).endswith(f"/{unit}")


def _this_command_again(arguments: Namespace) -> list[str]:
    memory = ["--memory", arguments.memory] if arguments.memory else []
    words = ["run", f"--cpus={arguments.cpus}", *memory, *arguments.command]
    return [*own_command(), *words]


def own_command() -> list[str]:
    is_module = os.path.basename(sys.argv[0]) == "__main__.py"
    return [
        sys.executable,
        *(["-m", "tuned_epyc"] if is_module else [os.path.abspath(sys.argv[0])]),
    ]


def _share_balancer(host: Host) -> None:
    """Joins the pools' load balancers. The daemon parts them when this work has ended."""
    from tuned_epyc.host import reconciler

    if os.geteuid() == 0:
        reconciler.converge_slices(host)


def _save_pins(host: Host) -> None:
    """The first slice to start erases every pin on older kernels. The daemon puts these back."""
    from tuned_epyc.host import cpusets, kernel, reconciler

    if not kernel.keeps_pins(host) and not cpusets.is_controller_on(host):
        with contextlib.suppress(HostError):  # Verify reports a journal that cannot be written.
            reconciler.converge_slices(host)


def _scope(unit: str) -> list[str]:
    # From systemd 254 on, systemd-run may expand $NAME in the command unless told not to.
    usage = subprocess.run(["systemd-run", "--help"], capture_output=True, text=True, check=False)
    literal = ["--expand-environment=no"] if "--expand-environment" in usage.stdout else []
    return ["systemd-run", "--scope", "--quiet", "--collect", f"--slice={unit}", *literal, "--"]
