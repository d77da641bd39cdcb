"""The command against hwloc, and how planning grows. These run on generated sysfs trees."""

import contextlib
import io
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from unittest.mock import patch

from tests.emulator.server import ROOT
from tests.support import debian, machines, planning
from tests.support.kernel import FakeHost
from tuned_epyc.cli.main import main
from tuned_epyc.host import bus  # noqa: F401 - It must subclass Host before that is patched.
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.tree import Tree

from .report import ratio

ROUNDS = 15
PYTHON = "/usr/bin/python3"  # The one that the packages use.
PROFILE = """
    [epyc_partition]
    isolation=confine
    pool.feed=1 l3
    pool.db=10 cores
    [epyc_hugepages]
    per_node=10%
    [epyc_irq]
"""


SPREAD = "[epyc_partition]\nisolation=steer\npool.a=40% spread\npool.b=1 core per l3"
# It starts the command on a generated tree. This machine lacks those CPUs, so none is set.
RANK = """import os, sys
from tuned_epyc.machine.tree import Tree
Tree.__init__.__defaults__ = (sys.argv[1],)
os.sched_getaffinity, os.sched_setaffinity = lambda _: set(range(256)), lambda *_: None
from tuned_epyc.cli.main import main
main(["run", "--rank", "--", "true"])"""


def medians(*actions):
    """In milliseconds. The actions take turns, so that a busy moment hits them all."""
    times = [[] for _ in actions]
    for _ in range(ROUNDS):
        for own, action in zip(times, actions):
            cpuset.parse.cache_clear()
            cpuset.pack.cache_clear()
            started = time.perf_counter()
            action()
            own.append((time.perf_counter() - started) * 1000)
    return [*map(statistics.median, times)]


def peak_kib(action):
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak >> 10


def process(*words):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return lambda: subprocess.run(words, check=True, cwd=ROOT, **quiet)


def against_hwloc(folder):
    process(PYTHON, "-m", "compileall", "tuned_epyc")()
    tree = machines.write_tree(machines.epyc(2, 4, 4, 16), f"{folder}/tree")
    ours, selector = (PYTHON, "-m", "tuned_epyc"), "numa:all.l3:0"
    for name, peer, own in (
        (
            "hwloc-calc / cpus",
            ("hwloc-calc", "-i", tree, "--po", "-I", "pu", selector),
            ("cpus", selector),
        ),
        ("lstopo / topology", ("lstopo-no-graphics", "-i", tree), ("topology",)),
    ):
        times = medians(process(*peer), process(*ours, *own, "--machine", tree))
        ratio(f"{name}, 1,024 CPUs", *times, "ms", 2, at_least=True)


def start_of_a_rank(folder):
    machine = machines.epyc(2, 4, 2, 8)
    for number in range(100):
        kind = (machines.NVIDIA_GPU, machines.INFINIBAND, (0x0604,))[min(2, number // 8)]
        machine = machines.with_card(machine, kind, number % 8, f"0001:{number:02x}:00.0")
    host = FakeHost(f"{folder}/rank", machines.with_device(machine, "eth0", 0, 500))
    planning.start(host, "[epyc_irq]\n[epyc_partition]\nisolation=steer")
    host.put(
        {
            "/proc/self/environ": "LOCAL_RANK=3\0LOCAL_WORLD_SIZE=8\0PATH=/bin\0",
            **{f"/dev/nvidia{n}": "" for n in range(8)},
        }
    )
    ours, bare = medians(process(PYTHON, "-c", RANK, host.root), process("true"))
    ratio("run --rank on 256 CPUs, added / limit", ours - bare, 60, "ms", 1)


def actions_on(folder, scale):
    """96 CPUs with 400 IRQs, times scale. Without the start of Python, which would hide growth."""
    machine = machines.epyc(2, 2, 3 * scale, 4, memory=256 * machines.G)
    for number in range(10 * scale):
        machine = machines.with_device(machine, f"eth{number}", number % 4, 40)
    for number in range(scale * 2):
        machine = machines.with_card(
            machine, machines.NVIDIA_GPU, number % 4, f"0001:{number:02x}:00.0"
        )
    host, fleet = FakeHost(f"{folder}/{scale}", machine), f"{folder}/fleet{scale}"
    for number in range(10 * scale):
        machines.write_tree(machines.epyc(), f"{fleet}/{number}")
    for number in range(30 * scale):
        host.add_thread(1000 + number, "work", machine.cpus, f"/system.slice/{number}.service")

    def plan():
        keeper = Keeper(host, planning.profile(PROFILE), lambda _: None)
        keeper.preview()
        return keeper

    def command(line):
        def action():
            with contextlib.ExitStack() as stack:
                stack.enter_context(contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())))
                stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
                for name in (
                    *(f"cli.commands.{n}" for n in ("plan", "status", "vm", "ps", "export")),
                    "cli.planning",
                    "cli.vm_room",
                    "host.system",
                ):
                    stack.enter_context(patch(f"tuned_epyc.{name}.Host", lambda: host))
                stack.enter_context(
                    patch(
                        "tuned_epyc.machine.source.Tree",
                        lambda path: host if path == "/" else Tree(path),
                    )
                )
                stack.enter_context(patch("time.sleep"))
                assert main(line.split()) == 0

        return action

    plan().apply()
    answers = {"active_profile": "test", "verify_profile": True}
    host.call_tuned = lambda method, *_: answers.get(method, "")  # No daemon runs here.
    return {
        "plan": command(f"plan epyc-latency --profile-dir {debian.stock_profiles()}"),
        "status": command("status"),
        "vm, one of a quarter of the CPUs": command(f"vm --vcpus {24 * scale} --memory 8G"),
        "vm, many of 4 vCPUs": command(f"vm --vcpus 4 --memory 1G --count {10 * scale}"),
        "apply's planning": plan,
        "ps, with 30 units": command("ps --seconds 0.1"),
        "export ranks, of 8 ranks": command(f"export ranks --ranks {8 * scale}"),
        "a spread pool": lambda: planning.plan(SPREAD, machine),
        "plan, for 10 machines": command(
            f"plan epyc-latency --profile-dir {debian.stock_profiles()} --machine {fleet}"
        ),
    }


def run():
    with tempfile.TemporaryDirectory() as folder:
        against_hwloc(folder)
        start_of_a_rank(folder)
        small, large = actions_on(folder, 1), actions_on(folder, 10)
        for name in small:
            ratio(f"{name}: 10x / 1x", *medians(large[name], small[name]), "ms", 12)
            ratio("  peak memory", peak_kib(large[name]), peak_kib(small[name]), "KiB", 12)
