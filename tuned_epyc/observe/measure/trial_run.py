"""Runs the user's command once, and counts what the kernel did meanwhile."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
import signal
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from tuned_epyc.errors import HostError, InputError, quote
from tuned_epyc.machine.tree import Tree
from tuned_epyc.observe import usage

_PERF_EVENT_OPEN, _CLOSE_ON_EXEC = 298, 8  # On x86-64.
# The first fields of perf_event_attr: a software counter of CPU migrations, which children inherit.
_MIGRATIONS = struct.pack("=IIQ24xQ16x", 1, 64, 4, 1 << 1)


class Run(NamedTuple):
    value: float
    cpu_migrations: int | None  # Of the command's own tasks. The other two are the whole host's.
    page_migrations: int
    remote_pages: int


def parse_metric(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text, re.MULTILINE)
    except re.error as error:
        raise InputError(f"it is no regular expression: {error}") from None
    if pattern.groups != 1:
        raise InputError("put one pair of brackets around the number, as in 'tps = ([0-9.]+)'")
    return pattern


def once(tree: Tree, command: Sequence[str], metric: re.Pattern[str] | None) -> Run:
    before = usage.memory_counters(tree)
    # With a pipe, a daemon that the command leaves behind would keep us waiting.
    with tempfile.TemporaryFile("w+", errors="replace") as file, _migration_counter() as migrations:
        started = time.perf_counter()
        status = _run_in_own_group(command, file)
        seconds, moved = time.perf_counter() - started, migrations()
        file.seek(0)
        rise, output = usage.memory_counters(tree) - before, file.read()
    if status:
        raise HostError(f"{command[0]} failed with status {status}: {output.strip()[-500:]}")
    value = _number(metric, output) if metric else seconds
    return Run(value, moved, rise["pgmigrate_success"], rise["numa_other"])


def _run_in_own_group(command: Sequence[str], output: IO[str]) -> int:
    """When we are stopped, all that the command has started is stopped too."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    try:
        return process.wait()
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)
        raise


def _number(metric: re.Pattern[str], output: str) -> float:
    """The last match counts, since a summary comes at the end."""
    with contextlib.suppress(IndexError, ValueError):
        if math.isfinite(value := float(metric.findall(output)[-1])):
            return value
    raise InputError(
        f"--metric {quote(metric.pattern)} finds no number in {quote(output.strip()[-77:])}"
    )


@contextlib.contextmanager
def _migration_counter() -> Iterator[Callable[[], int | None]]:
    descriptor = -1
    if os.uname().machine == "x86_64":
        descriptor = ctypes.CDLL(None).syscall(
            _PERF_EVENT_OPEN, _MIGRATIONS, 0, -1, -1, _CLOSE_ON_EXEC
        )
    if descriptor < 0:
        yield lambda: None
        return
    try:
        yield lambda: int.from_bytes(os.read(descriptor, 8), "little")
    finally:
        os.close(descriptor)
