"""Has oslat or rtla spin on a pool, and reads its histogram of the gaps that it saw."""

from __future__ import annotations

import math
import re
import shutil
from typing import NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.tree import Tree

_BUCKETS = 1024  # Of one microsecond each.


class Gaps(NamedTuple):
    tool: str
    counts: dict[
        int, int
    ]  # By microseconds, for all CPUs together. The last has the longer ones too.
    longest: int


def command(tree: Tree, cpus: CpuSet, seconds: float) -> list[str]:
    """Gives the command line. Unless told, oslat puts a thread on CPU 0, outside the pool."""
    duration = f"{math.ceil(seconds)}s"
    if shutil.which("oslat"):
        main = ["--cpu-main-thread", str(min(cpus)), "--bucket-size", str(_BUCKETS)]
        return ["oslat", "--cpu-list", pack(cpus), *main, "--duration", duration]
    if (
        shutil.which("rtla")
        and "osnoise" in tree.get("/sys/kernel/tracing/available_tracers").split()
    ):
        return [
            "rtla",
            "osnoise",
            "hist",
            "--cpus",
            pack(cpus),
            "--duration",
            duration,
            "--entries",
            str(_BUCKETS),
        ]
    raise HostError("--gaps needs oslat, or rtla and a kernel with osnoise; install rt-tests")


def parse(tool: str, output: str) -> Gaps:
    rows = re.findall(
        r"(?m)^\s*(\d+)(?: \(us\):)?((?:[ \t]+\d+)+)(?: \(including overflows\))?\s*$", output
    )
    counts = {int(gap): sum(map(int, columns.split())) for gap, columns in rows}
    longest = re.search(r"(?m)^\s*(?:Maximum|max):(.*)$", output)
    if not longest:
        raise HostError(f"{tool} gave no histogram: {output.strip()[-300:]}")
    most = max(map(int, re.findall(r"\d+", longest[1])), default=0)
    return Gaps(tool, {gap: count for gap, count in counts.items() if count}, most)
