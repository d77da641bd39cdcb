"""Traces chosen CPUs in a trace instance of our own, which leaves other tracers alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from tuned_epyc.host import guardian
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet, mask

INSTANCES = "/sys/kernel/tracing/instances"

_PREFIX = "tuned-epyc-"
_BUFFERS_KB, _MOST_KB_A_CPU = 64 << 10, 2 << 10
# The kernel refuses while the files of a process that was killed are still being closed.
_REMOVE = 'for _ in 1 2 3 4 5; do [ ! -d "$0" ] || rmdir "$0" 2>/dev/null && exit; sleep 1; done'


def is_available(host: Host) -> bool:
    return os.access(host.path(INSTANCES), os.W_OK)


@contextlib.contextmanager
def traced(host: Host, cpus: CpuSet, filters: Mapping[str, str]) -> Iterator[Callable[[], str]]:
    """filters has one for each event. Each call of the result gives the new lines."""
    _remove_orphans(host)
    folder = f"{INSTANCES}/{_PREFIX}{os.getpid()}"
    with guardian.afterwards(["sh", "-c", _REMOVE, host.path(folder)]):
        host.make_group(folder)
        host.write(f"{folder}/buffer_size_kb", 4)
        host.write(f"{folder}/tracing_cpumask", mask(cpus))
        for cpu in cpus:
            size = min(_MOST_KB_A_CPU, _BUFFERS_KB // len(cpus))
            host.write(f"{folder}/per_cpu/cpu{cpu}/buffer_size_kb", size)
        for event, condition in filters.items():
            if host.exists(f"{folder}/events/{event}"):
                if condition:
                    host.write(f"{folder}/events/{event}/filter", condition)
                host.write(f"{folder}/events/{event}/enable", 1)
        # A reader that blocks would have the traced CPUs interrupt themselves to wake it.
        pipe = os.open(host.path(f"{folder}/trace_pipe"), os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield lambda: _drain(pipe)
        finally:
            os.close(pipe)


def _drain(pipe: int) -> str:
    """It stops after a while, since busy CPUs can write faster than we read."""
    parts: list[bytes] = []
    with contextlib.suppress(BlockingIOError):
        while len(parts) < 4096 and (part := os.read(pipe, 1 << 16)):
            parts.append(part)
    return b"".join(parts).decode(errors="replace")


def _remove_orphans(host: Host) -> None:
    """A kill of the whole cgroup takes the guardian too."""
    for pid in host.numbered(INSTANCES, _PREFIX):
        if not host.exists(f"/proc/{pid}"):
            host.remove_if_empty(f"{INSTANCES}/{_PREFIX}{pid}")
